apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../prefill, ../decode, router.yaml, network-policy.yaml, pod-monitor.yaml]
