# Any image with Python 3.11 or later, venv and pip will do.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/berth
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY service service
RUN /opt/berth/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${BASE} AS cpu
COPY --from=build /opt/berth /opt/berth
RUN install --directory --owner 10001 --group 10001 /models /cache
ENV PATH=/opt/berth/bin:/usr/local/bin:/usr/bin:/bin \
    BERTH_HOST=0.0.0.0 \
    BERTH_REPO=/models \
    HOME=/cache \
    TMPDIR=/cache
USER 10001:10001
EXPOSE 8000 8001
ENTRYPOINT ["berth"]
CMD ["serve"]
