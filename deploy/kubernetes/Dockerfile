# An image that holds only Keel. In the top directory:
#
#   make package
#   docker build -f deploy/kubernetes/Dockerfile -t keel:1 build/out/packages
FROM debian:12-slim
COPY keel-*.tar.gz /tmp/
RUN mkdir /opt/keel && tar -C /opt/keel --strip-components 1 -xf /tmp/keel-*.tar.gz && rm /tmp/keel-*.tar.gz
