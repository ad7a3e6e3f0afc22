# The container needs packaging/seccomp.json, as Docker's default profile denies io_uring: see docs/install.md.
# This file has not been run with Docker.

FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release -p leveret -p leveret-loadgen

FROM debian:bookworm-slim
RUN useradd --uid 5672 --user-group --home-dir /var/lib/leveret --shell /usr/sbin/nologin leveret \
    && install -d -o leveret -g leveret -m 700 /var/lib/leveret \
    && install -d /etc/leveret \
    && printf 'listeners.tcp.default = 5672\nmanagement.tcp.port = 15672\n' >/etc/leveret/rabbitmq.conf
COPY --from=build /source/target/release/leveret /source/target/release/leveret-loadgen /usr/local/bin/
ENV LEVERET_DATA_DIR=/var/lib/leveret LEVERET_CONFIG=/etc/leveret/rabbitmq.conf
USER 5672:5672
WORKDIR /etc/leveret
VOLUME /var/lib/leveret
EXPOSE 5672 15672
HEALTHCHECK CMD ["leveret", "status"]
ENTRYPOINT ["leveret"]
CMD ["serve"]
