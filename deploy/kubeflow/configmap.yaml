# The init container that Kubeflow's training operator (v1) gives each PyTorchJob worker.
apiVersion: v1
kind: ConfigMap
metadata:
  name: wait-for-master-template
data:
  initContainer.yaml: |
    - name: init-pytorch
      image: "{{.InitContainerImage}}"
      imagePullPolicy: IfNotPresent
      args: ["--timeout=1h", "{{.MasterAddr}}"]
      resources:
        requests: {cpu: 100m, memory: 32Mi}
        limits: {cpu: 100m, memory: 32Mi}
      securityContext:
        runAsNonRoot: true
        # Overrides a pod that runs as root. Remove this line on OpenShift, which assigns the uid.
        runAsUser: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
