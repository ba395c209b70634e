# A base for your own kustomization, which sets `namespace:` and `images:`. docs/operator.md has an example.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [install.yaml]
configurations: [kustomize-fields.yaml]
