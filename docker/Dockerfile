# Build from the repository's root: docker build -f docker/Dockerfile -t es-acg .

FROM python:3.15-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/es-acg \
 && python -m pip --python /opt/es-acg/bin/python install --no-cache-dir -c requirements.lock .

FROM python:3.15-slim
RUN useradd --uid 10001 --create-home --home-dir /data es-acg
COPY --from=build /opt/es-acg /opt/es-acg
# The model is not in the image. The first start downloads it to /data/.cache.
ENV PATH=/opt/es-acg/bin:$PATH HOME=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8200
HEALTHCHECK --interval=15s --timeout=10s --start-period=15m \
  CMD ["python", "-c", "import urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:8200/_acg/health')"]
ENTRYPOINT ["es-acg"]
CMD ["serve", "--host", "0.0.0.0"]
