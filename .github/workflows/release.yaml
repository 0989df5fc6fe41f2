# Publishes the wheel to PyPI, and the images and the chart to GitHub's registry, for a tag vX.Y.Z.
# docs/contributing.md says what must be set up first.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version of the program and of the chart
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -F "project(gradwire VERSION $version " CMakeLists.txt
          grep -Fx "version: $version" deploy/helm/Chart.yaml
          grep -Fx "appVersion: $version" deploy/helm/Chart.yaml
      - uses: mamba-org/setup-micromamba@v2
      - name: Build and test the wheel, as root for the sake of debootstrap
        run: sudo env "PATH=$PATH" GRADWIRE_FULL_SIZE=1 scripts/test wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  images:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {target: cpu, suffix: ""}
          - {target: cuda, suffix: -cuda}
          - {target: pytorch, suffix: -pytorch}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build and push
        env:
          TARGET: ${{ matrix.target }}
          SUFFIX: ${{ matrix.suffix }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}$SUFFIX
          docker build -f deploy/Dockerfile --target "$TARGET" -t "$image" .
          docker run --rm --entrypoint gradwire "$image" --version
          docker push "$image"

  chart:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      - name: Point the chart at the images, and push it
        env:
          TOKEN: ${{ github.token }}
        run: |
          yq -i ".image.repository = \"ghcr.io/${GITHUB_REPOSITORY,,}\"" deploy/helm/values.yaml
          helm package deploy/helm
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm push gradwire-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"

  # This comes last, since PyPI never takes a version twice.
  pypi:
    needs: chart
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
