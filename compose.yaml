# Ollama, gpu-scaler serve and Open WebUI, with the NVIDIA Container Toolkit. docs/serve.md has the steps.
services:
  ollama:
    image: ollama/ollama
    gpus: all
    restart: unless-stopped
    volumes: [ollama:/root/.ollama]
  gpu-scaler:
    build: .
    environment:
      GPU_SCALER_OLLAMA_URL: http://ollama:11434
      # That Ollama's card is the one that this container sees.
      GPU_SCALER_GPU_SOURCES: http://ollama:11434 = local
    gpus: all
    # To see the games on the host.
    pid: host
    # Clients on the host reach it at Ollama's usual port.
    ports: ["127.0.0.1:11434:11435"]
    restart: unless-stopped
    # Running replies may end first.
    stop_grace_period: 10m
    volumes: [gpu-scaler:/home/gpu-scaler]
  open-webui:
    image: openwebui/open-webui
    environment:
      OLLAMA_BASE_URL: http://gpu-scaler:11435
    ports: ["127.0.0.1:3000:8080"]
    restart: unless-stopped
    volumes: [open-webui:/app/backend/data]
volumes: {ollama: {}, gpu-scaler: {}, open-webui: {}}
