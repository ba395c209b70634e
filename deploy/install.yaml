# Generated from the chart by deploy/generate. Put your images' names in place of registry.example/...
# To remove it, add -l app.kubernetes.io/name=wait-for-master. That spares the CRDs, whose deletion would delete your jobs.
apiVersion: v1
kind: Namespace
metadata:
  name: wait-for-master
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Source: wait-for-master/templates/deployment.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
spec:
  # Unlike minAvailable, this never blocks the drain of a node that holds the only replica.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: wait-for-master
      app.kubernetes.io/component: operator
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
---
# Source: wait-for-master/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
data:
  image: "registry.example/wait-for-master:0.4.0"
  imagePullPolicy: "IfNotPresent"
  imagePullSecrets: "[]"
  resources: "{}"
  extraArgs: "[]"
  timeout: "1h"
  probe: "false"
  prepull: "true"
  sidecar: "false"
  framework: ""
  initContainer.yaml: ""
  clusterDomain: ""
---
# Source: wait-for-master/templates/crd-rendezvous.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: rendezvous.wait-for-master.io
spec:
  group: wait-for-master.io
  names:
    kind: Rendezvous
    plural: rendezvous
    shortNames:
    - rdzv
    singular: rendezvous
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.masterAddress
      name: Master
      type: string
    - jsonPath: .status.workers.gated
      name: Gated
      type: integer
    - jsonPath: .status.workers.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.workers.joined
      name: Joined
      type: integer
    - jsonPath: .status.workers.missed
      name: Missed
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Makes the pods of an existing workload wait for their master, without changes
          to the workload's manifest. It applies only to pods created after it. If several
          match a pod, the oldest applies.
        properties:
          spec:
            description: >-
              The pods to select, the master that they wait for, and when and where they are
              scheduled.
            properties:
              barrier:
                description: "Start no trainer until every rank has connected to the master's waiter, and write /run/rendezvous/hostfile. Default: false."
                nullable: true
                type: boolean
              framework:
                description: "The framework whose environment variables are added to the app containers. Default: pytorch for a plain Indexed Job or StatefulSet, else none."
                enum:
                - pytorch
                - accelerate
                - jax
                - none
                nullable: true
                type: string
              gate:
                description: >-
                  A scheduling gate that keeps the pods unscheduled, with no GPU allocated, until
                  its conditions are met.
                nullable: true
                properties:
                  master:
                    default: false
                    description: >-
                      Wait until the master's pod is Running. Ignored for gang-scheduled pods, which
                      it would deadlock.
                    type: boolean
                  resources:
                    description: Wait until these objects exist in this namespace.
                    items:
                      properties:
                        apiVersion:
                          description: The object's group and version, such as batch/v1.
                          maxLength: 317
                          pattern: ^([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+$
                          type: string
                        kind:
                          description: The object's kind, such as Job.
                          maxLength: 63
                          minLength: 1
                          type: string
                        name:
                          description: The object's name, in this namespace.
                          maxLength: 253
                          pattern: ^[^/%,=\\\s]+$
                          type: string
                      required:
                      - apiVersion
                      - kind
                      - name
                      type: object
                    maxItems: 32
                    type: array
                  timeout:
                    description: "Remove a pod's gate this long after its creation, even if the conditions are not met; 0s disables the timeout. Default: 30m."
                    nullable: true
                    pattern: ^([0-9]{1,8}|([0-9]{1,4}(\.[0-9]{1,3})?(ms|s|m|h) ?|[0-9]{1,2}d ?){1,4})$
                    type: string
                type: object
              master:
                description: >-
                  The master that the pods wait for. If omitted, it is detected from each pod. If
                  none is detected, only gate and subsets apply.
                nullable: true
                properties:
                  address:
                    description: A DNS name or an IP address, with no port.
                    maxLength: 254
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a DNS name or an IP address
                      rule: >-
                        isIP(self) || self.matches('^([A-Za-z0-9_][A-Za-z0-9_-]{0,62}([.]|$))+$') &&
                        !self.matches('^[0-9.]+$')
                  selector:
                    description: The master's pod, for which the operator creates a headless Service.
                    nullable: true
                    properties:
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: The labels of the master's pod.
                        minProperties: 1
                        type: object
                    required:
                    - matchLabels
                    type: object
                type: object
                x-kubernetes-validations:
                - message: give either address or selector
                  rule: has(self.address) != has(self.selector)
              maxRestarts:
                description: >-
                  If any rank fails, restart every rank's trainer in its pod, up to this many
                  times. It implies barrier and wrap.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              port:
                description: The master's port. If omitted, it is detected from each pod.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                nullable: true
                type: integer
              prepull:
                description: "Run the waiter in the worker's own image, so that the image is pulled during the wait. Default: true."
                nullable: true
                type: boolean
              probe:
                description: "Also wait until the master's port accepts a connection. Default: false."
                nullable: true
                type: boolean
              sidecar:
                description: "Keep the waiter as a native sidecar that rewrites the env file when the master's address changes. Default: false."
                nullable: true
                type: boolean
              subsets:
                description: >-
                  Assigns pods to groups of nodes by their index in their role. Subsets are
                  filled in order.
                items:
                  properties:
                    maxReplicas:
                      description: "The maximum number of pods in this subset: a number, or a percentage of the workload's replicas, rounded up. Only the last may omit it."
                      maxLength: 4
                      nullable: true
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations:
                      - message: must be a number from 0, or a percentage up to 100%
                        rule: "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^(100|[1-9]?[0-9])%$')"
                    name:
                      description: The subset's name, which must be unique.
                      maxLength: 63
                      minLength: 1
                      type: string
                    nodeSelector:
                      additionalProperties:
                        type: string
                      description: >-
                        Added to each pod's nodeSelector. For a key that both have, the pod's own value
                        takes precedence.
                      type: object
                    tolerations:
                      description: Added to each pod's tolerations.
                      items:
                        description: >-
                          The pod this Toleration is attached to tolerates any taint that matches the
                          triple <key,value,effect> using the matching operator <operator>.
                        properties:
                          effect:
                            description: >-
                              Effect indicates the taint effect to match. Empty means match all taint
                              effects. When specified, allowed values are NoSchedule, PreferNoSchedule and NoExecute.
                            type: string
                          key:
                            description: >-
                              Key is the taint key that the toleration applies to. Empty means match all
                              taint keys. If the key is empty, operator must be Exists; this combination means to
                              match all values and all keys.
                            type: string
                          operator:
                            description: >-
                              Operator represents a key's relationship to the value. Valid operators are
                              Exists and Equal. Defaults to Equal. Exists is equivalent to wildcard for value, so
                              that a pod can tolerate all taints of a particular category.
                            type: string
                          tolerationSeconds:
                            description: >-
                              TolerationSeconds represents the period of time the toleration (which must be
                              of effect NoExecute, otherwise this field is ignored) tolerates the taint. By
                              default, it is not set, which means tolerate the taint forever (do not evict). Zero
                              and negative values will be treated as 0 (evict immediately) by the system.
                            format: int64
                            type: integer
                          value:
                            description: >-
                              Value is the taint value the toleration matches to. If the operator is Exists,
                              the value should be empty, otherwise just a regular string.
                            type: string
                        type: object
                      type: array
                  required:
                  - name
                  type: object
                maxItems: 32
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: only the last subset may omit maxReplicas
                  rule: self.all(s, has(s.maxReplicas) || s.name == self[size(self) - 1].name)
              targetFilter:
                description: Selects a subset of the workload's pods.
                nullable: true
                properties:
                  replicasPathList:
                    description: |-
                      Dot paths to numbers in the workload, where a number indexes a list. Their sum is the base of percentages,
                      in place of spec.replicas.
                    items:
                      maxLength: 253
                      pattern: ^[^.]+(\.[^.]+)*$
                      type: string
                    maxItems: 32
                    type: array
                  selector:
                    description: The labels of the pods to select. If omitted, all of the workload's pods.
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-validations:
                          - message: values must be given for In and NotIn, and only for them
                            rule: >-
                              (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                              0)
                        maxItems: 32
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                type: object
              targetRef:
                description: "The workload: a pod, or any direct or indirect owner of pods. Optional if targetFilter has a selector."
                nullable: true
                properties:
                  apiVersion:
                    description: The object's group and version, such as batch/v1.
                    maxLength: 317
                    pattern: ^([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+$
                    type: string
                  kind:
                    description: The object's kind, such as Job.
                    maxLength: 63
                    minLength: 1
                    type: string
                  name:
                    description: The object's name, in this namespace.
                    maxLength: 253
                    pattern: ^[^/%,=\\\s]+$
                    type: string
                required:
                - apiVersion
                - kind
                - name
                type: object
              timeout:
                description: "The waiter's timeout, such as 90s or 1h, counted from each start of its container; 0s disables it. Default: 1h."
                nullable: true
                pattern: ^([0-9]{1,8}|([0-9]{1,4}(\.[0-9]{1,3})?(ms|s|m|h) ?|[0-9]{1,2}d ?){1,4})$
                type: string
              until:
                description: "What a worker waits for: started (the master's training container has started) or resolves (the master's name resolves in DNS). Default: started."
                enum:
                - started
                - resolves
                - null
                nullable: true
                type: string
              wrap:
                description: "Run the waiter in the training container, before its command, instead of in an init container. Default: false."
                nullable: true
                type: boolean
            type: object
            x-kubernetes-validations:
            - message: give targetRef, targetFilter.selector, or both
              rule: has(self.targetRef) || has(self.targetFilter) && has(self.targetFilter.selector)
            - message: targetFilter.replicasPathList needs targetRef
              rule: >-
                has(self.targetRef) || !has(self.targetFilter) ||
                !has(self.targetFilter.replicasPathList)
            - message: a percentage in subsets.maxReplicas needs targetRef
              rule: >-
                has(self.targetRef) || !has(self.subsets) || self.subsets.all(s,
                !has(s.maxReplicas) || type(s.maxReplicas) == int)
          status:
            description: The state that the operator last observed.
            nullable: true
            properties:
              conditions:
                default: []
                description: >-
                  The condition Ready. Its reason and message say what the pods are waiting for,
                  or what is wrong.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              masterAddress:
                description: The address that the workers wait for.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: ""
                description: >-
                  Ready once there are workers and none is gated, waiting or has failed to join;
                  otherwise Waiting.
                type: string
              workers:
                default:
                  gated: 0
                  joined: 0
                  missed: 0
                  waiting: 0
                description: The numbers of selected pods in each state, excluding the master.
                properties:
                  gated:
                    default: 0
                    description: Pods that have the scheduling gate.
                    format: int32
                    type: integer
                  joined:
                    default: 0
                    description: Pods that have finished waiting.
                    format: int32
                    type: integer
                  missed:
                    default: 0
                    description: >-
                      Pods that should have been selected, but were created while the webhook was
                      unavailable.
                    format: int32
                    type: integer
                  waiting:
                    default: 0
                    description: Pods without the scheduling gate whose waiter has not finished.
                    format: int32
                    type: integer
                type: object
            type: object
        required:
        - spec
        title: Rendezvous
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: wait-for-master/templates/crd-rendezvousjob.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: rendezvousjobs.wait-for-master.io
spec:
  group: wait-for-master.io
  names:
    kind: RendezvousJob
    plural: rendezvousjobs
    shortNames:
    - rjob
    singular: rendezvousjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.restarts
      name: Restarts
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Running")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A distributed job, for clusters with no training operator. Kubernetes' Job
          controller runs its pods.
        properties:
          spec:
            description: |-
              The job's roles, and how it runs. Only backoffLimit, suspend and ttlSecondsAfterFinished can be
              changed.
            properties:
              backoffLimit:
                default: 3
                description: >-
                  The maximum number of restarts of the whole job after a pod fails. A
                  disruption, such as an eviction, does not count.
                format: int32
                minimum: 0.0
                type: integer
              barrier:
                description: "Start no trainer until every rank has connected to the master's waiter, and write /run/rendezvous/hostfile. Default: false."
                nullable: true
                type: boolean
              framework:
                default: pytorch
                description: "The framework whose environment variables the pods get: pytorch, accelerate, jax, tensorflow (TF_CONFIG) or none."
                enum:
                - pytorch
                - accelerate
                - jax
                - tensorflow
                - none
                type: string
              gang:
                description: "Creates a PodGroup for this gang scheduler: volcano or coscheduling."
                enum:
                - volcano
                - coscheduling
                - null
                nullable: true
                type: string
              maxRestarts:
                description: >-
                  If any rank fails, restart every rank's trainer in its pod, up to this many
                  times. It implies barrier and wrap.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              port:
                default: 29500
                description: The master's port.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              prepull:
                description: "Run the waiter in the worker's own image, so that the image is pulled during the wait. Default: true."
                nullable: true
                type: boolean
              probe:
                description: "Also wait until the master's port accepts a connection. Default: false."
                nullable: true
                type: boolean
              roles:
                description: The first pod of the first role is the master, and ranks follow this order.
                items:
                  properties:
                    name:
                      description: The role's name. Its Job is named <job>-<role>.
                      maxLength: 59
                      pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                      type: string
                    replicas:
                      default: 1
                      description: The number of pods.
                      format: int32
                      maximum: 100000.0
                      minimum: 1.0
                      type: integer
                    template:
                      description: >-
                        The pods' template, as in a Job. Its restartPolicy is always Never, and its
                        subdomain is the job's Service.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  - template
                  type: object
                maxItems: 32
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: each role's name must be unique
                  rule: self.all(a, self.exists_one(b, b.name == a.name))
                - message: there must be a role other than ps
                  rule: self.exists(role, role.name != 'ps')
              sidecar:
                description: "Keep the waiter as a native sidecar that rewrites the env file when the master's address changes. Default: false."
                nullable: true
                type: boolean
              succeedsWith:
                description: |-
                  The job has succeeded when these roles have, and the others are then stopped.
                  Default: every role but ps.
                items:
                  maxLength: 59
                  type: string
                maxItems: 32
                minItems: 1
                nullable: true
                type: array
              suspend:
                default: false
                description: >-
                  Stops all pods. Resuming recreates every role's Job, and does not count as a
                  restart.
                type: boolean
              timeout:
                description: "The waiter's timeout, such as 90s or 1h, counted from each start of its container; 0s disables it. Default: 1h."
                nullable: true
                pattern: ^([0-9]{1,8}|([0-9]{1,4}(\.[0-9]{1,3})?(ms|s|m|h) ?|[0-9]{1,2}d ?){1,4})$
                type: string
              ttlSecondsAfterFinished:
                description: >-
                  Deletes the job this long after it succeeded or failed. If omitted, the job is
                  not deleted.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              until:
                description: "What a worker waits for: started (the master's training container has started) or resolves (the master's name resolves in DNS). Default: started."
                enum:
                - started
                - resolves
                - null
                nullable: true
                type: string
              wrap:
                description: "Run the waiter in the training container, before its command, instead of in an init container. Default: false."
                nullable: true
                type: boolean
            required:
            - roles
            type: object
            x-kubernetes-validations:
            - fieldPath: .barrier
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.barrier) ? has(oldSelf.barrier) && self.barrier == oldSelf.barrier : !has(oldSelf.barrier)"
            - fieldPath: .framework
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.framework) ? has(oldSelf.framework) && self.framework == oldSelf.framework : !has(oldSelf.framework)"
            - fieldPath: .gang
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.gang) ? has(oldSelf.gang) && self.gang == oldSelf.gang : !has(oldSelf.gang)"
            - fieldPath: .maxRestarts
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.maxRestarts) ? has(oldSelf.maxRestarts) && self.maxRestarts == oldSelf.maxRestarts : !has(oldSelf.maxRestarts)"
            - fieldPath: .port
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.port) ? has(oldSelf.port) && self.port == oldSelf.port : !has(oldSelf.port)"
            - fieldPath: .prepull
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.prepull) ? has(oldSelf.prepull) && self.prepull == oldSelf.prepull : !has(oldSelf.prepull)"
            - fieldPath: .probe
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.probe) ? has(oldSelf.probe) && self.probe == oldSelf.probe : !has(oldSelf.probe)"
            - fieldPath: .roles
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.roles) ? has(oldSelf.roles) && self.roles == oldSelf.roles : !has(oldSelf.roles)"
            - fieldPath: .sidecar
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.sidecar) ? has(oldSelf.sidecar) && self.sidecar == oldSelf.sidecar : !has(oldSelf.sidecar)"
            - fieldPath: .succeedsWith
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.succeedsWith) ? has(oldSelf.succeedsWith) && self.succeedsWith == oldSelf.succeedsWith : !has(oldSelf.succeedsWith)"
            - fieldPath: .timeout
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.timeout) ? has(oldSelf.timeout) && self.timeout == oldSelf.timeout : !has(oldSelf.timeout)"
            - fieldPath: .until
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.until) ? has(oldSelf.until) && self.until == oldSelf.until : !has(oldSelf.until)"
            - fieldPath: .wrap
              message: can't be changed; only backoffLimit, suspend, ttlSecondsAfterFinished can
              rule: "has(self.wrap) ? has(oldSelf.wrap) && self.wrap == oldSelf.wrap : !has(oldSelf.wrap)"
            - fieldPath: .succeedsWith
              message: must name only roles of this job
              rule: "!has(self.succeedsWith) || self.succeedsWith.all(name, self.roles.exists(role, role.name == name))"
            - fieldPath: .roles
              message: the limit on a job's pods is 16384
              optionalOldSelf: true
              rule: oldSelf.hasValue() || self.roles.map(r, r.replicas).sum() <= 16384
          status:
            description: The state that the operator last observed.
            nullable: true
            properties:
              attempt:
                default: 0
                description: >-
                  The number of the current attempt, from 0. It increases whenever the roles'
                  Jobs are recreated.
                format: int32
                type: integer
              backoff:
                description: >-
                  The delay before the next attempt, after one that was disrupted or that the API
                  server rejected.
                nullable: true
                properties:
                  count:
                    description: The number of consecutive attempts that were disrupted or rejected.
                    format: int32
                    type: integer
                  until:
                    description: No attempt starts before this time.
                    format: date-time
                    type: string
                required:
                - count
                - until
                type: object
              completionTime:
                description: When the job succeeded or failed.
                format: date-time
                nullable: true
                type: string
              conditions:
                default: []
                description: >-
                  The condition Running, whose reason and message say what the job is doing, and
                  finally Succeeded or Failed.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              disruptions:
                default: 0
                description: The number of restarts caused by a disruption, such as an eviction.
                format: int32
                type: integer
              lastFailure:
                description: >-
                  The first pod that failed or was disrupted in the latest attempt that had one,
                  with the cause and the end of its log.
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: Pending, Running, Suspended, Succeeded or Failed.
                enum:
                - Pending
                - Running
                - Suspended
                - Succeeded
                - Failed
                type: string
              queue:
                description: The Kueue queue that the job is in.
                nullable: true
                type: string
              restarts:
                default: 0
                description: The number of restarts caused by a failure.
                format: int32
                type: integer
              roles:
                additionalProperties:
                  properties:
                    active:
                      default: 0
                      description: Pods that are pending or running.
                      format: int32
                      type: integer
                    failed:
                      default: 0
                      description: Pods that have failed.
                      format: int32
                      type: integer
                    succeeded:
                      default: 0
                      description: Pods that have succeeded.
                      format: int32
                      type: integer
                  type: object
                default: {}
                description: The current attempt's pods, by role.
                type: object
              succeededIndexes:
                additionalProperties:
                  type: string
                description: >-
                  The indexes of the current attempt's pods that succeeded without being deleted
                  or evicted, by role, such as 0-3,7.
                type: object
            type: object
        required:
        - spec
        title: RendezvousJob
        type: object
        x-kubernetes-validations:
        - message: >-
            metadata.name must start with a letter and hold no dot, as it also names a
            Service
          rule: self.metadata.name.matches('^[a-z]([a-z0-9-]*[a-z0-9])?$')
        - fieldPath: .spec.roles
          message: <job>-<role>-<index> is a host name, so it must have at most 63 characters
          rule: >-
            self.spec.roles.all(r, size(self.metadata.name) + size(r.name) +
            size(string(r.replicas - 1)) + 2 <= 63)
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wait-for-master:cluster
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
rules:
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
# To see which nodes are NotReady.
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [wait-for-master]
  verbs: [list, watch, patch]
# For a RendezvousJob that is queued in Kueue.
- {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors, workloadpriorityclasses], verbs: [get]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get, list]}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wait-for-master:workloads
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
rules:
# Pods are patched only to remove our scheduling gate, and to write our own annotations.
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
# To fail and delete a pod on a NotReady node, so that its controller replaces it.
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
# Events are watched for the probe output of waiters with max-restarts.
- {apiGroups: [""], resources: [events], verbs: [create, list, watch]}
# To diagnose why pods are stuck.
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
- {apiGroups: [wait-for-master.io], resources: [rendezvous], verbs: [list, watch]}
- {apiGroups: [wait-for-master.io], resources: [rendezvous/status], verbs: [patch]}
# For a Rendezvous' gate.resources, and for the variable names in a ConfigMap of envFrom.
- {apiGroups: [""], resources: [configmaps, persistentvolumeclaims], verbs: [list, watch]}
# To fit our containers' resources to them.
- {apiGroups: [""], resources: [limitranges], verbs: [list]}
# To count a pod's GPUs.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [list]}
# Owners, for a pod's world size and a Rendezvous' targetRef.
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [statefulsets, replicasets, deployments], verbs: [get, list, watch]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, xgboostjobs, paddlejobs, jaxjobs], verbs: [get, list, watch]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list, watch]}
- {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch]}
- {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get, list, watch]}
- {apiGroups: [wait-for-master.io], resources: [rendezvousjobs], verbs: [list, watch, delete]}
- {apiGroups: [wait-for-master.io], resources: [rendezvousjobs/status], verbs: [patch]}
- {apiGroups: [batch], resources: [jobs], verbs: [create, patch, delete]}
- {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [get, list, watch, create, patch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wait-for-master:further-kinds
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
aggregationRule:
  clusterRoleSelectors:
  - matchLabels: {wait-for-master.io/aggregate-to-operator: "true"}
---
# Source: wait-for-master/templates/rbac.yaml
# For users: whoever may edit a namespace's workloads may edit these custom resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wait-for-master:edit
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
- {apiGroups: [wait-for-master.io], resources: ["rendezvous","rendezvousjobs"], verbs: ["create","update","patch","delete","deletecollection"]}
---
# Source: wait-for-master/templates/rbac.yaml
# For users: whoever may view a namespace's workloads may view these custom resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wait-for-master:view
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- {apiGroups: [wait-for-master.io], resources: ["rendezvous","rendezvousjobs"], verbs: ["get","list","watch"]}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wait-for-master:cluster
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wait-for-master:cluster}
subjects:
- {kind: ServiceAccount, name: wait-for-master, namespace: "wait-for-master"}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wait-for-master:workloads
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wait-for-master:workloads}
subjects:
- {kind: ServiceAccount, name: wait-for-master, namespace: "wait-for-master"}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wait-for-master:further-kinds
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wait-for-master:further-kinds}
subjects:
- {kind: ServiceAccount, name: wait-for-master, namespace: "wait-for-master"}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [wait-for-master-tls], verbs: [list, watch, create, patch, update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [wait-for-master], verbs: [get, patch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
# Source: wait-for-master/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: wait-for-master}
subjects:
- {kind: ServiceAccount, name: wait-for-master, namespace: "wait-for-master"}
---
# Source: wait-for-master/templates/deployment.yaml
apiVersion: v1
kind: Service
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
spec:
  selector:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/component: operator
  ports:
  - {name: https, port: 443, targetPort: https}
---
# Source: wait-for-master/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wait-for-master
  namespace: "wait-for-master"
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
spec:
  replicas: 2
  # Lets a Ready pod reach the Service on every node before `helm --wait` returns or an old pod is deleted.
  minReadySeconds: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      app.kubernetes.io/name: wait-for-master
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/name: wait-for-master
      annotations:
        # New replicas refuse an invalid config, so `helm upgrade --wait` fails now, while the old ones still serve.
        internal.wait-for-master.io/config: "708d70bcadb27b94a56d225729b25fe7c268b775e5e08913e9d404e337938768"
    spec:
      serviceAccountName: wait-for-master
      enableServiceLinks: false
      nodeSelector: {"kubernetes.io/os":"linux"}
      topologySpreadConstraints:
      - {"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"operator","app.kubernetes.io/name":"wait-for-master"}},"maxSkew":1,"topologyKey":"kubernetes.io/hostname","whenUnsatisfiable":"ScheduleAnyway"}
      containers:
      - name: operator
        image: "registry.example/wait-for-master-operator:0.4.0"
        imagePullPolicy: IfNotPresent
        resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"50m","memory":"64Mi"}}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        args:
        - --config=/etc/wait-for-master
        - --threadiness=16
        - --log-format=text
        - --jobs=true
        ports:
        - {name: https, containerPort: 8443}
        readinessProbe:
          httpGet: {path: /readyz, port: https, scheme: HTTPS}
          periodSeconds: 2
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: https, scheme: HTTPS}
          timeoutSeconds: 5
        volumeMounts:
        - {name: config, mountPath: /etc/wait-for-master, readOnly: true}
      volumes:
      - name: config
        configMap: {name: wait-for-master}
---
# Source: wait-for-master/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: wait-for-master
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
  annotations:
    # Otherwise AKS rewrites each namespaceSelector, which conflicts with Helm 4's next upgrade. The selectors already exclude kube-system.
    admissions.enforcer/disabled: "true"
webhooks:
- name: pod.wait-for-master.io
  # The pod has opted in, and may need the injected rank.
  failurePolicy: Fail
  objectSelector:
    matchLabels: {wait-for-master.io/inject: "true"}
  # The operator writes caBundle, so that the rendered manifests contain no certificate.
  clientConfig:
    service: {name: wait-for-master, namespace: "wait-for-master", path: /mutate}
  rules:
  - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
  admissionReviewVersions: [v1]
  # Admission writes nothing, so dry runs are served too.
  sideEffects: None
  # Another webhook may add the master's address after this webhook's first invocation.
  reinvocationPolicy: IfNeeded
  timeoutSeconds: 10
  namespaceSelector:
    matchExpressions:
    # Neither the cluster nor the operator may depend on the operator to start.
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, "wait-for-master"]}
- name: namespace.wait-for-master.io
  # Most pods of a namespace need no injection. A pod that misses it gets the Event InjectionMissed.
  failurePolicy: Ignore
  objectSelector:
    matchExpressions:
    - {key: wait-for-master.io/inject, operator: NotIn, values: ["true", "false"]}
  # The operator writes caBundle, so that the rendered manifests contain no certificate.
  clientConfig:
    service: {name: wait-for-master, namespace: "wait-for-master", path: /mutate}
  rules:
  - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
  admissionReviewVersions: [v1]
  # Admission writes nothing, so dry runs are served too.
  sideEffects: None
  # Another webhook may add the master's address after this webhook's first invocation.
  reinvocationPolicy: IfNeeded
  timeoutSeconds: 10
  namespaceSelector:
    matchExpressions:
    # Neither the cluster nor the operator may depend on the operator to start.
    - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, "wait-for-master"]}
    - {key: wait-for-master.io/inject, operator: In, values: ["true"]}
---
# Source: wait-for-master/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wait-for-master
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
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
      request.userInfo.username == 'system:serviceaccount:wait-for-master:wait-for-master'
      || request.userInfo.username.startsWith('system:serviceaccount:')
      && request.userInfo.username.endsWith(':wait-for-master')
      && authorizer.group('admissionregistration.k8s.io').resource('mutatingwebhookconfigurations')
      .name('wait-for-master').check('watch').allowed()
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
# Source: wait-for-master/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wait-for-master
  labels:
    app.kubernetes.io/name: wait-for-master
    app.kubernetes.io/version: "0.4.0"
spec:
  policyName: wait-for-master
  validationActions: [Deny]
