# Serves an .onnx export, without PyTorch. docs/deployment.md has the commands.
FROM python:3.11-slim

WORKDIR /source
COPY LICENSE LICENSE
COPY deploy deploy
COPY src src
RUN pip install --no-cache-dir ./deploy

USER nobody
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
# Without RESNETKIT_TOKEN, the server makes a token and prints it.
ENTRYPOINT ["resnet"]
CMD ["serve", "/model.onnx", "--host", "0.0.0.0"]
