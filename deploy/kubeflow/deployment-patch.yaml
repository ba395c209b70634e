# Points the training operator at the template and at your image. It replaces `args`, so add any that you already pass.
spec:
  template:
    spec:
      containers:
      - name: training-operator
        args:
        - --pytorch-init-container-image=registry.example/wait-for-master:0.4.0
        - --pytorch-init-container-template-file=/etc/wait-for-master/initContainer.yaml
        volumeMounts:
        - {name: wait-for-master-template, mountPath: /etc/wait-for-master, readOnly: true}
      volumes:
      - name: wait-for-master-template
        configMap: {name: wait-for-master-template}
