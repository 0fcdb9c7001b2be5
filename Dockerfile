FROM python:3.11-slim

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY shared /src/shared
COPY workers /src/workers
COPY scheduler /src/scheduler
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[excel,kafka,postgres]' && rm -r /src \
    && useradd --uid 10001 --create-home headrace \
    && install -d -o headrace /srv/headrace /srv/headrace/lake /var/lib/headrace

USER headrace
WORKDIR /srv/headrace
ENV HEADRACE_STATE_DIR=/var/lib/headrace
ENTRYPOINT ["headrace"]
CMD ["--help"]
