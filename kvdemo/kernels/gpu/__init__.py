"""The GPU's kernel, written in Triton. Importing any module here needs Triton, which comes with torch for CUDA."""
