- name: init-pytorch
  image: {{.InitContainerImage}}
  imagePullPolicy: IfNotPresent
  resources:
    limits:
      cpu: 100m
      memory: 20Mi
    requests:
      cpu: 50m
      memory: 10Mi
  command: ['sh', '-c', 'for try in $(seq {{.MaxTries}}); do nslookup {{.MasterAddr}} && exit 0; echo waiting for master; sleep 2; done; exit 1']
