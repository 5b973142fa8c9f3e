# Adds a running vLLM, SGLang or llama.cpp server to the drafters. Give each replica of it a bridge
# of its own: behind a load balancer, calls would miss the prefix cache.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bridge
spec:
  replicas: 1
  selector:
    matchLabels: {app: bridge}
  template:
    metadata:
      labels: {app: bridge, drafts-for: qwen3}
    spec:
      enableServiceLinks: false
      containers:
        - name: bridge
          image: spectre
          args:
            - bridge
            - http://existing-0.existing:8000
            - --tokenizer=Qwen/Qwen3-0.6B
            - --host=0.0.0.0
            - --lend=tcp://0.0.0.0:7100
            - --link-key=/keys/drafter.key
          ports:
            - {name: http, containerPort: 8200}
            - {name: link, containerPort: 7100}
          resources:
            requests: {cpu: 1, memory: 1Gi}
          # /health fails while the server is down, which a restart of the bridge would not mend.
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: drafter-key}
