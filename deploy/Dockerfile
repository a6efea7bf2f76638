# vLLM's image with kvferry in it, for engines and routers alike. From the repository's root:
#   docker build -f deploy/Dockerfile -t kvferry:0.1.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0
FROM ${VLLM_IMAGE}

# Extras of the package, with commas: nixl, mooncake.
ARG EXTRAS=""

COPY MANIFEST.in README.md pyproject.toml setup.py kvferry-source/
COPY src kvferry-source/src
# The image has the C compiler and Python's headers, since Triton needs them at run time.
RUN python3 -m pip install --no-cache-dir "./kvferry-source${EXTRAS:+[$EXTRAS]}" \
    && rm -r kvferry-source \
    && python3 -c "import kvferry.transport._native"

ENTRYPOINT ["kvferry"]
CMD ["--help"]
