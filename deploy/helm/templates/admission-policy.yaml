{{- /* Restricts the writes that rbac.yaml grants, by namespace, label and field. docs/security.md lists the rules. */}}
{{- if dig "enabled" true (.Values.admissionPolicy | default dict) }}
{{- $name := include "wait-for-master.clusterName" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  {{- include "wait-for-master.labels" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Exact
    # Only what RBAC grants, because the API server evaluates matchConditions for every client's matching request.
    # The status of our own kinds is left out: it reports NamespaceNotEnabled in the protected namespaces too.
    resourceRules:
    - {apiGroups: [""], apiVersions: ["*"], resources: [pods, pods/status], operations: [UPDATE, DELETE]}
    - {apiGroups: [""], apiVersions: ["*"], resources: [services], operations: [CREATE, UPDATE]}
    - {apiGroups: [""], apiVersions: ["*"], resources: [events], operations: [CREATE]}
    - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases], operations: [CREATE]}
    - {apiGroups: [admissionregistration.k8s.io], apiVersions: ["*"], resources: [mutatingwebhookconfigurations], operations: [UPDATE]}
    - {apiGroups: [batch], apiVersions: ["*"], resources: [jobs], operations: [CREATE, UPDATE, DELETE]}
    - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], apiVersions: ["*"], resources: [podgroups], operations: [CREATE, UPDATE]}
    - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], resources: [workloads, workloads/status], operations: [CREATE, UPDATE, DELETE]}
    - {apiGroups: [wait-for-master.io], apiVersions: ["*"], resources: [rendezvousjobs], operations: [DELETE]}
  matchConditions:
  # kustomize's `namespace:` can't edit an expression. So the second term recognizes the operator's service account
  # in any namespace, by its name and its right on this installation's webhook.
  - name: is-operator
    expression: >-
      request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:wait-for-master'
      || request.userInfo.username.startsWith('system:serviceaccount:')
      && request.userInfo.username.endsWith(':wait-for-master')
      && authorizer.group('admissionregistration.k8s.io').resource('mutatingwebhookconfigurations')
      .name('{{ $name }}').check('watch').allowed()
  variables:
  - name: resource
    expression: request.resource.resource
  - name: isStatus
    expression: request.?subResource.orValue('') == 'status'
  - name: isPodUpdate
    expression: variables.resource == 'pods' && request.operation == 'UPDATE'
  - name: annotations
    expression: object.metadata.?annotations.orValue({})
  - name: oldAnnotations
    expression: oldObject.metadata.?annotations.orValue({})
  - name: gates
    expression: object.spec.?schedulingGates.orValue([])
  - name: oldGates
    expression: oldObject.spec.?schedulingGates.orValue([])
  validations:
  - message: the operator may not write in kube-system or in its own namespace
    reason: Forbidden
    expression: >-
      variables.resource in ['events', 'leases', 'mutatingwebhookconfigurations']
      || !(request.namespace in ['kube-system', request.userInfo.username.split(':')[2]])
  - message: the operator may create only Events with the source wait-for-master
    reason: Forbidden
    expression: variables.resource != 'events' || object.?source.?component.orValue('') == 'wait-for-master'
  - message: the operator may create only the Lease wait-for-master
    reason: Forbidden
    expression: variables.resource != 'leases' || object.metadata.name == 'wait-for-master'
  # Otherwise it could extend its webhook to every object in the cluster.
  - message: the operator may change only the caBundle of its webhooks
    reason: Forbidden
    expression: >-
      variables.resource != 'mutatingwebhookconfigurations'
      || ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(key, object.metadata[?key] == oldObject.metadata[?key])
      && object.webhooks.size() == oldObject.webhooks.size()
      && object.webhooks.all(webhook, oldObject.webhooks.exists(old,
      webhook.size() == old.size()
      && webhook.all(key, key == 'clientConfig' || webhook[?key] == old[?key])
      && ['service', 'url'].all(key, webhook.clientConfig[?key] == old.clientConfig[?key])))
  # This also covers pods/status, through which a client can change metadata.
  - message: the operator may not change a pod's labels, ownerReferences or finalizers
    reason: Forbidden
    expression: >-
      !variables.isPodUpdate
      || ['labels', 'ownerReferences', 'finalizers', 'generateName'].all(key, object.metadata[?key] == oldObject.metadata[?key])
  # The time of a CEL loop is quadratic in its length, so a tenant's pod with 40,000 annotations would take many seconds.
  - message: the operator may change only annotations under internal.wait-for-master.io/, on a pod with at most 1000 annotations
    reason: Forbidden
    expression: >-
      !variables.isPodUpdate || variables.annotations == variables.oldAnnotations
      || [variables.annotations, variables.oldAnnotations].all(annotations, annotations.size() <= 1000)
      && [variables.annotations, variables.oldAnnotations].all(annotations, annotations.all(key,
      key.startsWith('internal.wait-for-master.io/') || variables.annotations[?key] == variables.oldAnnotations[?key]))
  # The API server itself refuses a new gate, so counting the gates is enough.
  - message: the operator may change a pod's spec only to remove the scheduling gate wait-for-master.io/rendezvous
    reason: Forbidden
    expression: >-
      !variables.isPodUpdate || object.spec == oldObject.spec
      || [object.spec, oldObject.spec].all(spec, spec.all(key, key == 'schedulingGates' || object.spec[?key] == oldObject.spec[?key]))
      && variables.gates.size() == variables.oldGates.size() - 1
      && {'name': 'wait-for-master.io/rendezvous'} in variables.oldGates
      && !({'name': 'wait-for-master.io/rendezvous'} in variables.gates)
  # An evicted master on a lost node blocks its workers through DNS, even if it was never injected.
  - message: the operator may fail or delete only a pod that it injected, or that Kubernetes has already evicted
    reason: Forbidden
    expression: >-
      variables.resource != 'pods' || variables.isPodUpdate && !variables.isStatus
      || 'internal.wait-for-master.io/injected' in oldObject.metadata.?labels.orValue({})
      || has(oldObject.metadata.deletionTimestamp)
      && oldObject.status.?conditions.orValue([]).exists(condition, condition.type == 'DisruptionTarget' && condition.status == 'True')
  - message: the operator may change a pod's status only to set the phase Failed and its conditions
    reason: Forbidden
    expression: >-
      !(variables.isPodUpdate && variables.isStatus)
      || object.status.phase == 'Failed'
      && [object.status, oldObject.status].all(status,
      status.all(key, key in ['phase', 'conditions'] || object.status[?key] == oldObject.status[?key]))
  - message: the operator may create only objects with the label app.kubernetes.io/managed-by=wait-for-master
    reason: Forbidden
    expression: >-
      !(variables.resource in ['services', 'jobs', 'podgroups', 'workloads']) || request.operation != 'CREATE'
      || object.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'wait-for-master'
  # The operator restores a label that a user has removed, so the owner and the generated name count too.
  - message: the operator may change or delete only objects that it created
    reason: Forbidden
    expression: >-
      !(variables.resource in ['services', 'jobs', 'podgroups', 'workloads']) || request.operation == 'CREATE'
      || oldObject.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'wait-for-master'
      || oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.apiVersion.startsWith('wait-for-master.io/'))
      || variables.resource == 'services' && oldObject.metadata.name.matches('^wfm-[0-9a-f]{10}$')
  # Otherwise it could expose pods outside the cluster, or intercept the traffic to any address.
  - message: the operator may write only headless Services without externalIPs
    reason: Forbidden
    expression: >-
      variables.resource != 'services'
      || object.spec.?clusterIP.orValue('') == 'None' && !has(object.spec.externalIPs)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  {{- include "wait-for-master.labels" . | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
