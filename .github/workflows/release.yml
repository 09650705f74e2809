# Builds the files of a release, and keeps them with the run. It publishes nothing.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: The function
        run: |
          scripts/build --check
          mkdir dist
          cp filters/gpu_scaler_function.py filters/gpu_scaler_import.json dist
      - name: The wheel, which has to be of the tag's version
        run: |
          .venv/bin/uv build --wheel
          test -f "dist/gpu_scaler-${GITHUB_REF_NAME#v}-py3-none-any.whl"
      - name: The image
        run: |
          docker build --tag "gpu-scaler:${GITHUB_REF_NAME#v}" .
          docker save "gpu-scaler:${GITHUB_REF_NAME#v}" | gzip >dist/gpu-scaler-image.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: gpu-scaler-${{ github.ref_name }}
          path: dist
