# From the repository's root:  docker build -f docker/Dockerfile -t draftgate .
# For CUDA, add  --build-arg BASE_IMAGE=vllm/vllm-openai:v0.36.0
# For CPU, add   --build-arg BASE_IMAGE=vllm/vllm-openai-cpu:v0.36.0-x86_64
ARG BASE_IMAGE=vllm/vllm-openai-rocm:v0.36.0
FROM ${BASE_IMAGE}

USER root
ENV DRAFTGATE_TRAINER_PATH=/opt/draftgate/trainer-packages
COPY . /opt/draftgate
RUN bash /opt/draftgate/docker/install.sh

# Weights and compiled kernels all go under /cache, so one volume keeps them.
# USER is for torch, which needs a name even under a `--user` that has none.
ENV HOME=/home/draftgate \
    USER=draftgate \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    VLLM_CACHE_ROOT=/cache/vllm \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    CCACHE_DIR=/cache/ccache \
    PYTHONUNBUFFERED=1 \
    DRAFTGATE_SERVER_HOST=0.0.0.0

LABEL org.opencontainers.image.title="draftgate" \
      org.opencontainers.image.description="An OpenAI-compatible server over vLLM with selectable speculative decoding"

# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/draftgate
EXPOSE 8000
HEALTHCHECK --start-period=1h --interval=15s --timeout=10s --retries=4 \
    CMD ["python3", "/opt/draftgate/docker/healthcheck.py"]

# tini passes signals on, and reaps the workers that a killed engine leaves behind.
ENTRYPOINT ["tini", "-s", "--", "python3", "/opt/draftgate/docker/entrypoint.py"]
CMD []
