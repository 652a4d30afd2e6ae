FROM rust:1.95-slim-trixie AS build
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/build/target \
    cargo build --release --locked --bin outbox-cdc \
    && install -D target/release/outbox-cdc /out/outbox-cdc

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/outbox-cdc /usr/local/bin/
RUN useradd --uid 10001 --user-group --no-create-home --no-log-init --shell /usr/sbin/nologin outbox
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
ENTRYPOINT ["outbox-cdc"]
