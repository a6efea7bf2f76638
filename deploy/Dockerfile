# vLLM's image with kvferry in it, for engines and routers alike. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvferry:0.1.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
# For SGLang engines, give an image of SGLang here.
ARG BASE_IMAGE=${VLLM_IMAGE}
FROM ${BASE_IMAGE}

# For a base that lacks them: nixl, mooncake, or both with a comma. vLLM's own image has both. What
# the base has is kept, and what it lacks is installed in the build for its CUDA version.
ARG EXTRAS=""

COPY MANIFEST.in README.md pyproject.toml setup.py kvferry-source/
COPY requirements kvferry-source/requirements
COPY scripts/install-transports kvferry-source/scripts/
COPY src kvferry-source/src
# The image has the C compiler and Python's headers, since Triton needs them at run time.
RUN python3 -m pip install --no-cache-dir "./kvferry-source[otel]" \
    && python3 kvferry-source/scripts/install-transports --only "$EXTRAS" --no-cache-dir \
    && rm -r kvferry-source \
    && python3 -c "import kvferry.router._native, kvferry.transport._native"

ENTRYPOINT ["kvferry"]
CMD ["--help"]
