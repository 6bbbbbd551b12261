"""`make gpu`: the checks that need a real GPU. docs/dev/gpu.md describes them."""
