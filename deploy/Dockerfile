# The daemon alone, with no framework. From the repository's root:
#   docker build -f deploy/Dockerfile -t loaderd:0.1.0 .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY loaderd loaderd
COPY client client
RUN python -m venv /opt/loaderd \
    && /opt/loaderd/bin/pip install --no-cache-dir --constraint constraints.txt ".[hdf5-filters,audio,image,tensors,cloud]"

FROM python:3.11-slim-bookworm
# tini reaps orphans: the process that reads buckets, and the workers of a fork server that was killed.
# Debian keeps only its current version, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 --mode 0750 /run/loaderd /var/cache/loaderd
COPY --from=build /opt/loaderd /opt/loaderd
ENV PATH=/opt/loaderd/bin:$PATH \
    LOADERD_ADDRESS=/run/loaderd \
    LOADERD_ROOT=/data \
    XDG_CACHE_HOME=/var/cache
USER 10001:10001
HEALTHCHECK --interval=10s --timeout=10s --start-period=30s CMD ["loaderd", "status", "--json"]
ENTRYPOINT ["tini", "--", "loaderd"]
CMD ["serve"]
