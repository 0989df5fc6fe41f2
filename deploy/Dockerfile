# From the project's root, with BuildKit (Docker 23 or later) or Buildah:
#
#   docker build -f deploy/Dockerfile -t gradwire:0.1.0 .
#   docker build -f deploy/Dockerfile -t gradwire:0.1.0-cuda --target cuda .
#   docker build -f deploy/Dockerfile -t gradwire:0.1.0-pytorch --target pytorch .
#
# The images install the .deb, so the libraries that they get are those that the program links.
# They start with tini, since a container's first process never gets a signal that it is not yet
# ready for: a pod that was deleted as it started would run on for its whole grace period.

ARG BASE=docker.io/library/debian:12-slim
# These two must be the same release of one distribution.
ARG CUDA_TOOLKIT=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_BASE=docker.io/library/ubuntu:24.04

FROM ${BASE} AS toolchain
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup

FROM toolchain AS cpu-build
COPY . .
RUN scripts/package

FROM ${CUDA_TOOLKIT} AS cuda-build
WORKDIR /src
COPY scripts/setup scripts/
RUN scripts/setup
COPY . .
RUN scripts/package && test -f build/deb/lib/libgradwire-cuda.so
RUN mkdir /cublas && cp -L /usr/local/cuda/lib64/libcublas.so.?? /usr/local/cuda/lib64/libcublasLt.so.?? /cublas

FROM toolchain AS wheel
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends python3-pip
COPY . .
RUN pip wheel --no-deps -w dist .

# For workers on GPUs. Of CUDA it needs only cuBLAS: the container runtime brings the driver.
FROM ${CUDA_BASE} AS cuda
COPY --from=cuda-build /cublas /usr/local/lib
COPY --from=cuda-build /src/deploy/debian/install-in-image /src/dist/*.deb /install/
RUN /install/install-in-image /install/*.deb && rm -r /install
ENV XDG_CACHE_HOME=/var/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where some clusters, such as GKE, mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
USER 65532:65532
ENTRYPOINT ["tini", "--", "gradwire"]

FROM ${BASE} AS runtime
COPY --from=cpu-build /src/deploy/debian/install-in-image /src/dist/*.deb /install/
RUN /install/install-in-image /install/*.deb && rm -r /install
ENV XDG_CACHE_HOME=/var/cache

# A start for your own PyTorch workers, on CPUs.
FROM runtime AS pytorch
COPY --from=wheel /src/dist/*.whl /install/
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends python3-venv && \
    rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/venv && \
    /opt/venv/bin/pip install -q --no-cache-dir "$(echo /install/*.whl)[torch]" && rm -r /install
COPY examples/*.py /opt/examples/
ENV PATH=/opt/venv/bin:$PATH
USER 65532:65532
ENTRYPOINT ["tini", "--"]

# For every role, and the default.
FROM runtime AS cpu
USER 65532:65532
ENTRYPOINT ["tini", "--", "gradwire"]
