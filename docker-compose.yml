# `docker compose up` exports the models in model_repo/models.toml, then serves them.
x-berth: &berth
  build: .
  read_only: true
  cap_drop: [ALL]

services:
  export:
    <<: *berth
    command: [export, --plan, /plan/models.toml]
    environment: [HF_TOKEN]
    volumes:
      - ./model_repo/models.toml:/plan/models.toml:ro
      - models:/models
      - cache:/cache

  gateway:
    <<: *berth
    depends_on:
      export: {condition: service_completed_successfully}
    environment: [BERTH_API_KEY]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: ["models:/models:ro"]

volumes:
  models:
  cache:
