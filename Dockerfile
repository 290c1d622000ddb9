FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --profile dist --locked -p siding-server

FROM debian:trixie-slim
# Valkey runs the caches. The certificates are for webhooks and for Postgres over TLS.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tini valkey-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 10001 --user-group --home-dir /data siding \
    && install -d -o siding -g siding /data
COPY --from=build /source/target/dist/siding /usr/local/bin/siding
COPY deploy/entrypoint /usr/local/bin/entrypoint

# With PORT set, the server binds all interfaces. The data directory is the Railway volume if one is mounted, otherwise
# $XDG_DATA_HOME/siding. There is no VOLUME, because Railway rejects that instruction.
ENV PORT=8080 SIDING_AMQP=[::]:5672 XDG_DATA_HOME=/data
# REST, SQS and the console; AMQP; the first cache.
EXPOSE 8080 5672 6379
HEALTHCHECK --interval=10s --timeout=6s --start-period=30s CMD ["siding", "health"]
ENTRYPOINT ["tini", "--", "entrypoint"]
CMD ["serve"]
