# From the repository's root: docker build -f deploy/Dockerfile -t hitfinder .
# For optional readers or Dask, add --build-arg EXTRAS=[formats,euxfel,cluster].
# The image includes torch's CUDA build; for a GPU, run it with --gpus all.

FROM python:3.11 AS build
ARG EXTRAS=""
RUN python -m venv /opt/hitfinder
COPY . /source
RUN /opt/hitfinder/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.11-slim
COPY --from=build /opt/hitfinder /opt/hitfinder
RUN useradd --create-home --uid 1000 hitfinder && install -d -o hitfinder /data
# The kernels are compiled for the machine that runs them, at the first start.
ENV PATH=/opt/hitfinder/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
USER hitfinder
WORKDIR /data
EXPOSE 9100
ENTRYPOINT ["hitfinder"]
CMD ["--help"]
