# A tag such as v1.2.3 publishes a release. Started by hand, this builds and tries it all, and
# publishes nothing.
name: release

on:
  push: {tags: ["v*"]}
  workflow_dispatch:

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      PLATFORMS: linux/amd64,linux/arm64
      TAG: ${{ github.event_name == 'push' && github.ref_name || '' }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3

      - name: Build the wheel and the chart
        run: |
          repository="ghcr.io/${GITHUB_REPOSITORY,,}"
          make package REPOSITORY="$repository" TAG="$TAG"
          echo "REPOSITORY=$repository" >> "$GITHUB_ENV"
          echo "VERSION=$(.venv/bin/python -c 'import stagewire; print(stagewire.__version__)')" >> "$GITHUB_ENV"
      - name: Build each platform's image, and try it
        run: |
          for platform in ${PLATFORMS//,/ }; do
            docker buildx build --platform "$platform" --load --tag candidate .
            docker run --rm --platform "$platform" candidate python -c \
              'import stagewire.agent.service, stagewire_operator.cluster.controller, vllm_router'
            docker run --rm --platform "$platform" --interactive candidate \
              stagewire check - < examples/vllm/nvidia.yaml
          done
      - uses: actions/upload-artifact@v4
        with: {name: release, path: dist/release}

      - name: Publish the images, the chart and the wheel
        if: github.event_name == 'push'
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker buildx build --platform "$PLATFORMS" --push --tag "$REPOSITORY:$VERSION" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          helm push "dist/release/stagewire-$VERSION.tgz" "oci://${REPOSITORY%/*}/charts"
          gh release create "$TAG" dist/release/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
