FROM rust:1.95-slim-trixie AS build
# Debian drops superseded versions from its mirrors, so a pinned one would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libssl-dev make pkg-config \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/build/target \
    cargo build --release --locked --bin outbox-cdc \
    && install -D target/release/outbox-cdc /out/outbox-cdc

FROM debian:trixie-slim
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libssl3t64 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /out/outbox-cdc /usr/local/bin/
RUN useradd --uid 10001 --user-group --no-create-home --no-log-init --shell /usr/sbin/nologin outbox
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
ENTRYPOINT ["outbox-cdc"]
