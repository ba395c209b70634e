name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ['v*']

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: '1.100'

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
    - uses: actions/checkout@v4
      # The upgrade tests build the release from the history.
      with: {fetch-depth: 0}
    - uses: mamba-org/setup-micromamba@v2
    - name: Install the toolchain that the Dockerfile uses
      run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
    - name: Check that a tag is the package's and the chart's version
      if: github.ref_type == 'tag'
      run: |
        grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
        grep -qx "version: ${GITHUB_REF_NAME#v}" deploy/helm/Chart.yaml
    - name: Run every check
      run: |
        sudo modprobe br_netfilter
        # Docker's own containerd conflicts with the distribution's.
        sudo apt-get remove -y containerd.io docker-ce
        sudo git config --system --add safe.directory '*'
        sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run

  build:
    if: github.ref_type == 'tag'
    needs: test
    strategy:
      matrix:
        include:
        - {architecture: amd64, runner: ubuntu-24.04}
        - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - name: Build and push both images, and take their binaries
      run: |
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        mkdir binaries
        for pair in waiter:wait-for-master operator:wait-for-master-operator; do
          program=${pair#*:}
          image=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/$program:${GITHUB_REF_NAME#v}-$ARCHITECTURE
          docker build --target "${pair%:*}" --tag "$image" .
          docker run --rm "$image" --version
          docker push "$image"
          docker cp "$(docker create "$image"):/$program" "binaries/$program-linux-$ARCHITECTURE"
        done
    - name: Run the waiter's tests on the binary that deploy/build-waiter made for the image
      run: |
        rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
        install -D "binaries/wait-for-master-linux-$ARCHITECTURE" target/images/wait-for-master
        WAITER=$PWD/target/images/wait-for-master PROGRAMS=$PWD/target/images cargo test --locked --test waiter --test released
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.architecture }}
        path: binaries

  plugin:
    if: github.ref_type == 'tag'
    needs: test
    strategy:
      matrix:
        include:
        - {platform: linux-amd64, runner: ubuntu-24.04, build: static}
        - {platform: linux-arm64, runner: ubuntu-24.04-arm, build: static}
        - {platform: darwin-arm64, runner: macos-15, build: build --release --locked --target host-tuple}
    runs-on: ${{ matrix.runner }}
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
    - uses: actions/checkout@v4
    - name: Build the kubectl plugin, and pack it as krew wants it
      run: |
        rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
        cargo ${{ matrix.build }} --features operator --bin kubectl-wait_for_master
        cp target/*/release/kubectl-wait_for_master .
        ./kubectl-wait_for_master --version
        tar -czf "kubectl-wait_for_master-$PLATFORM.tar.gz" kubectl-wait_for_master LICENSE
    - uses: actions/upload-artifact@v4
      with:
        name: ${{ matrix.platform }}
        path: kubectl-wait_for_master-*.tar.gz

  publish:
    needs: [build, plugin]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
    - uses: actions/checkout@v4
    - uses: actions/download-artifact@v4
      with: {path: release, merge-multiple: true}
    - name: Publish the images for both architectures, the chart, the binaries and the krew manifest
      run: |
        version=${GITHUB_REF_NAME#v}
        registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        for image in "$registry"/wait-for-master{,-operator}:"$version"; do
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
        done
        sed -i -E "/^ *#/!s|registry\.example(/wait-for-master(-operator)?):[0-9.]+|$registry\1:$version|" \
          deploy/helm/values.yaml deploy/install.yaml
        cp deploy/install.yaml release/
        helm package deploy/helm --destination release
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        helm push "release/wait-for-master-$version.tgz" "oci://$registry/charts"
        deploy/krew-manifest "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME" release >krew.yaml
        mv krew.yaml release/
        (cd release && sha256sum -- * >../SHA256SUMS)
        gh release create "$GITHUB_REF_NAME" --generate-notes release/* SHA256SUMS
