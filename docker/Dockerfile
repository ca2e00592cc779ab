# The `mega` command, the C library and CA certificates, and nothing else. From the root of the checkout:
#   docker build --file docker/Dockerfile --tag mega .
# scripts/image puts a released command in the place of the stage `files`, and so compiles and pulls nothing.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin mega && docker/make-root target/release/mega /image

FROM scratch AS files
COPY --from=build /image /

FROM scratch
COPY --from=files /root /
COPY --from=files --chown=65532:65532 /own/cache /cache
COPY --from=files --chown=65532:65532 /own/home/mega /home/mega
ENV PATH=/usr/local/bin HOME=/home/mega MEGA_CACHE_DIR=/cache
USER 65532:65532
WORKDIR /home/mega
# A container that reads this volume as another user needs the group 65532, unless MEGA_CACHE_PUBLIC=1 is set here.
VOLUME /cache
ENTRYPOINT ["mega"]
CMD ["--help"]
