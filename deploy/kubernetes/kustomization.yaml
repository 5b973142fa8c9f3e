apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - drafters.yaml
  - target.yaml
  # - bridged.yaml
images:
  - name: spectre
    newName: registry.example/spectre
  - name: spectre-vllm
    newName: registry.example/spectre-vllm
