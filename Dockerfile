# docker build -t ingest:cpu .
# docker build -t ingest:gpu --build-arg DEVICE=gpu .
# Neither has ever been built. docs/clusters.md says what has been checked.
ARG RAY=2.61.0
ARG DEVICE=cpu

FROM rayproject/ray:${RAY}-py311-cpu AS cpu
# The usual torch would bring gigabytes of CUDA libraries.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch torchvision
ENV EXTRAS=timm,masks,medical,s3,gcs,azure,hub

FROM rayproject/ray:${RAY}-py311-gpu AS gpu
ENV EXTRAS=cuda13,timm,masks,medical,s3,gcs,azure,hub

FROM ${DEVICE}
USER root
# gcc builds the core and Triton's kernels; jpegtran tiles a pack's JPEGs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libjpeg-turbo-progs \
    && rm -rf /var/lib/apt/lists/*
USER ray
# docs/clusters.md says why.
ENV RAY_idle_worker_killing_time_threshold_ms=60000 RAY_free_objects_batch_size=1
COPY --chown=ray . /tmp/source
RUN pip install --no-cache-dir "/tmp/source[${EXTRAS}]" && rm -rf /tmp/source
