# Allows ingress to the pods of the Job mnist only from that Job's pods.
# It opens every port within the job, as trainers choose theirs at random. If another policy covers
# those, add `ports: [{port: 29499}]` to the rule, for the barrier alone.
# If a policy blocks the barrier's port, a worker logs connect-timeout.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mnist}
spec:
  podSelector: {matchLabels: {job-name: mnist}}
  ingress:
    - from: [{podSelector: {matchLabels: {job-name: mnist}}}]
  # Where egress is denied too, add the same pods, and DNS:
  # policyTypes: [Ingress, Egress]
  # egress:
  #   - to: [{podSelector: {matchLabels: {job-name: mnist}}}]
  #   - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
  #     ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
