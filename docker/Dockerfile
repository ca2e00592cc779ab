# The `mega` command, the C library and CA certificates, and nothing else. From the root of the checkout:
#   docker build --file docker/Dockerfile --tag mega .
FROM rust:1.95-bookworm AS build
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin mega \
    && install -D --strip target/release/mega /image/usr/local/bin/mega
RUN ldd /image/usr/local/bin/mega | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory /image \
    && cp --parents /etc/ssl/certs/ca-certificates.crt /image \
    && echo 'mega:x:65532:65532::/home/mega:/sbin/nologin' > /image/etc/passwd \
    && echo 'mega:x:65532:' > /image/etc/group \
    && install -d -m 1777 /image/tmp \
    && install -d -o 65532 -g 65532 /image/cache /image/home/mega

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/bin HOME=/home/mega MEGA_CACHE_DIR=/cache
USER 65532:65532
WORKDIR /home/mega
# A container that reads this volume as another user needs the group 65532, unless MEGA_CACHE_PUBLIC=1 is set here.
VOLUME /cache
ENTRYPOINT ["mega"]
CMD ["--help"]
