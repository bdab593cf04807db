"""`python -m gpuheap` is the `gpuheap` command."""

from gpuheap.cli import main

if __name__ == "__main__":
    main()
