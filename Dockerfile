# Builds for the architecture that it runs on. The targets are `waiter`, which is the default, and `operator`.
ARG BUILDER=rust:1.100-bookworm

FROM ${BUILDER} AS source
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY src src

FROM ${BUILDER} AS build-waiter
WORKDIR /src
COPY deploy/build-waiter deploy/
# The waiter has its own toolchain, which that script names. A builder that already has it and musl needs no network.
RUN version=$(sed -n 's/^RUST=//p' deploy/build-waiter) && \
    { test -d "/opt/rust-$version" || rustup toolchain install "$version" --profile minimal --component rust-src; }
RUN test -f "/usr/lib/$(uname -m)-linux-musl/libc.a" || \
    { apt-get update && apt-get install -y --no-install-recommends musl-dev; }
COPY --from=source /src .
# Each architecture has its own cache, or a build for several would find another's binary in it.
ARG TARGETARCH
# The touch keeps a cache that is newer than this checkout from passing for its build.
RUN --mount=type=cache,id=wait-for-master-${TARGETARCH},target=/src/target \
    touch src/lib.rs && waiter=$(deploy/build-waiter) && cp "$waiter" /

FROM source AS build-operator
ARG TARGETARCH
# Built for speed, unlike the waiter: it is pulled once, and every pod's creation waits for it.
ENV CARGO_PROFILE_RELEASE_OPT_LEVEL=2
RUN --mount=type=cache,id=wait-for-master-${TARGETARCH},target=/src/target \
    touch src/lib.rs && cargo static --features operator --bin wait-for-master-operator && \
    cp target/*/release/wait-for-master-operator /

FROM scratch AS operator
COPY --from=build-operator /wait-for-master-operator /
USER 65532:65532
ENTRYPOINT ["/wait-for-master-operator"]

FROM scratch AS waiter
COPY --from=build-waiter /wait-for-master /
USER 65532:65532
ENTRYPOINT ["/wait-for-master"]
