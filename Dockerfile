# gpu-scaler serve. compose.yaml shows how to run it.
ARG BASE=python:3.12-slim
FROM ${BASE}
COPY . /source
RUN python3 -m venv /opt/gpu-scaler \
    && /opt/gpu-scaler/bin/pip install --quiet --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --uid 10001 --create-home gpu-scaler
ENV PATH=/opt/gpu-scaler/bin:$PATH HOME=/home/gpu-scaler GPU_SCALER_LISTEN=0.0.0.0:11435
USER 10001
# Its key, its settings and its state.
VOLUME /home/gpu-scaler
EXPOSE 11435
CMD ["gpu-scaler", "serve"]
