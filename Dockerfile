# Targets: cpu (the default), gpu, torch and locust. docs/deployment.md describes them.

# Any Debian or Ubuntu image with Python 3.11 or later, its headers, venv and pip will do.
ARG BASE=python:3.11.14-slim-bookworm

FROM ${BASE} AS environment
RUN python3 -m venv /opt/berth
ENV PATH=/opt/berth/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./

FROM environment AS cpu-packages
# More extras from pyproject.toml, with commas: openvino, or tensorrt for the gpu target.
ARG EXTRAS=""
RUN command -v g++ || { apt-get update && apt-get install --yes --no-install-recommends g++; }
COPY pyproject.toml setup.py MANIFEST.in README.md ./
COPY service service
RUN BERTH_REQUIRE_KERNELS=1 pip install --constraint constraints.txt ".[otel${EXTRAS:+,$EXTRAS}]"

# onnxruntime-gpu takes onnxruntime's place. CUDA and cuDNN come as wheels, the driver from the host.
FROM cpu-packages AS gpu-packages
RUN pip uninstall --yes onnxruntime \
    && pip install --constraint constraints.txt \
        "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' constraints.txt)"

# torch's wheel brings CUDA and Triton.
FROM cpu-packages AS torch-packages
RUN pip install --constraint constraints.txt torch

FROM environment AS locust
RUN pip install --constraint constraints.txt locust 'tritonclient[grpc]'
COPY --chmod=644 load_tests/locustfile.py ./
USER 10001:10001
EXPOSE 8089
ENTRYPOINT ["locust"]

FROM ${BASE} AS runtime
# TEI's image has curl, which its users' health checks run, and keeps its cache in /data.
RUN apt-get update && apt-get install --yes --no-install-recommends curl \
    && rm -r /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /models /cache /data \
    && ln --symbolic berth-entrypoint /usr/local/bin/text-embeddings-router
COPY --chmod=755 deploy/entrypoint.sh /usr/local/bin/berth-entrypoint
ENV PATH=/opt/berth/bin:/usr/local/bin:/usr/bin:/bin \
    BERTH_HOST=0.0.0.0 \
    BERTH_REPO=/models \
    HOME=/cache \
    TMPDIR=/cache
USER 10001:10001
EXPOSE 8000 8001
# With no arguments it runs `berth serve`, or `berth tei` if MODEL_ID is set.
ENTRYPOINT ["berth-entrypoint"]
CMD []

# GKE mounts the driver's libraries, and leaves it to the image to find them.
FROM runtime AS with-driver
ENV BERTH_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM with-driver AS gpu
COPY --from=gpu-packages /opt/berth /opt/berth

FROM with-driver AS torch
# Triton compiles its kernels' launchers as a model loads.
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
USER 10001:10001
COPY --from=torch-packages /opt/berth /opt/berth
ENV BERTH_BACKEND=torch

FROM runtime AS cpu
COPY --from=cpu-packages /opt/berth /opt/berth
