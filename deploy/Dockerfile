# An image for controller, workers and script. Build it in the root of a clone:
#   docker build -f deploy/Dockerfile -t byway .
#   docker build -f deploy/Dockerfile -t byway --build-arg JAX='jax[cuda13]==0.12.1' .

FROM rust:1.95-bookworm AS rust

FROM python:3.12-bookworm AS build
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.12-slim-bookworm
ARG JAX=jax==0.12.1
# What the script imports. These are the demo's.
ARG PACKAGES="flax optax orbax-checkpoint tqdm"
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl "$JAX" $PACKAGES \
    && useradd --create-home --uid 1000 byway
# GKE mounts the GPU's driver there, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY examples /home/byway/examples
USER 1000
WORKDIR /home/byway
ENTRYPOINT ["byway"]
