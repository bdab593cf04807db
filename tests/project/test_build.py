import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"


def test_build_stops_at_once_on_another_system(tmp_path):
    script = tmp_path / "elsewhere.cmake"
    script.write_text(f'set(CMAKE_HOST_SYSTEM_NAME Darwin)\ninclude("{ROOT}/CMakeLists.txt")')
    result = subprocess.run([CMAKE, "-P", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Linux only, and this is Darwin" in result.stderr
