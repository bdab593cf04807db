"""The layers of cpp/, as docs/architecture.md lists them. import-linter checks those of Python."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = re.findall(
    r"^\| `(\w+)/` \|",
    (ROOT / "docs" / "architecture.md").read_text().split("| `cpp/` |")[1].split("\n\n")[0],
    re.MULTILINE,
)
INCLUDES = [
    (path.parent.name, path.name, header)
    for path in (ROOT / "cpp").glob("*/*")
    for header in re.findall(r'^#\s*include\s*["<](.*)[">]', path.read_text(), re.MULTILINE)
]


def test_every_folder_is_a_layer():
    assert sorted(LAYERS) == sorted(folder.name for folder in (ROOT / "cpp").iterdir())


def test_no_layer_includes_a_later_one():
    upward = [
        (layer, file, header)
        for layer, file, header in INCLUDES
        if header.split("/")[0] in [*LAYERS[LAYERS.index(layer) + 1 :], ".."]
    ]
    assert upward == []


def test_only_the_driver_knows_cuda_and_only_the_bindings_know_python():
    def layers_that_include(pattern):
        return {layer for layer, _, header in INCLUDES if re.fullmatch(pattern, header)}

    assert layers_that_include(r"cu(da|pti).*\.h|driver/cuda_(api|driver)\.hpp") == {"driver"}
    assert layers_that_include(r"nanobind/.*|Python\.h") == {"bindings"}
