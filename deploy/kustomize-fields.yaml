# The fields of install.yaml that kustomize does not know.
images:
# The waiter's image.
- {kind: ConfigMap, path: data/image}
nameReference:
# The operator's own namespace, which the webhooks exclude.
- kind: Namespace
  fieldSpecs:
  - {kind: MutatingWebhookConfiguration, path: webhooks/namespaceSelector/matchExpressions/values}
