{{- if .Values.crds.install }}
# Generated from operator/stagewire_operator/api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: stagepipelines.stagewire.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stagewire.dev
  scope: Namespaced
  names:
    kind: StagePipeline
    plural: stagepipelines
    singular: stagepipeline
    shortNames:
    - spl
    categories:
    - stagewire
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Replicas
      type: string
      jsonPath: .status.readyReplicas
    - name: Edges
      type: string
      jsonPath: .status.connectedEdges
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Progress
      type: string
      jsonPath: .status.conditions[?(@.type=="Progressing")].reason
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A model served as stages, and the edges along which they send each other payloads.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: What is wanted.
            type: object
            properties:
              stages:
                description: The programs that make up the pipeline.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
                type: array
                items:
                  type: object
                  properties:
                    name:
                      title: a name of lower-case letters, digits and hyphens that starts with a letter
                      description: What edges, and `put` and `get` in other stages, call this stage.
                      type: string
                      maxLength: 61
                      pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    replicas:
                      description: How many replicas run this stage; 0 is allowed. It is copied to the
                        stage's PipelineStage only when it changes, so a count set by `kubectl scale`
                        or `autoscale` survives a re-apply.
                      type: integer
                      minimum: 0
                      maximum: 1000
                      default: 1
                    template:
                      description: An ordinary pod template, to which the agent is added as a sidecar.
                        Changing it replaces the stage's pods.
                      type: object
                      required:
                      - spec
                      properties:
                        metadata:
                          type: object
                          description: The pods' labels and annotations.
                          x-kubernetes-preserve-unknown-fields: true
                        spec:
                          type: object
                          description: See `kubectl explain pod.spec`.
                          required:
                          - containers
                          properties:
                            containers:
                              type: array
                              description: The stage's containers. Each can reach the pod's agent.
                              minItems: 1
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                          x-kubernetes-preserve-unknown-fields: true
                    ports:
                      description: The stage's own servers, offered by the Service `<pipeline>-<stage>`.
                        Changing them replaces the stage's pods.
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys:
                      - name
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            title: a name of lower-case letters, digits and hyphens that starts with a
                              letter
                            description: 'Names the port in the Service, and the variable that holds the
                              number to listen on: `http` gives STAGEWIRE_PORT_HTTP.'
                            type: string
                            maxLength: 61
                            pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                          port:
                            description: The TCP port that the Service offers.
                            type: integer
                            minimum: 1
                            maximum: 65535
                        required:
                        - name
                        - port
                      maxItems: 16
                      x-kubernetes-validations:
                      - rule: self.all(p, self.exists_one(q, q.port == p.port))
                        message: two ports of a stage have the same number
                    service:
                      type: object
                      properties:
                        labels:
                          description: Labels to add.
                          type: object
                          additionalProperties:
                            type: string
                          maxProperties: 64
                        annotations:
                          description: Annotations to add.
                          type: object
                          additionalProperties:
                            type: string
                          maxProperties: 64
                        type:
                          enum:
                          - ClusterIP
                          - LoadBalancer
                          - NodePort
                          type: string
                          description: As in any Service. If it is left out, ClusterIP.
                      description: Settings for that Service. Changing them replaces no pod.
                    pool:
                      type: object
                      properties:
                        size:
                          pattern: ^(([1-9][0-9]{0,14}(\.[0-9]{1,6})?|0\.[0-9]{0,5}[1-9][0-9]{0,5})(Ki|Mi|Gi|Ti|k|M|G|T)|[1-9][0-9]{0,14})$
                          minimum: 1
                          title: a size in bytes, such as 64Mi, 1.5Gi or 500M
                          x-kubernetes-int-or-string: true
                          description: The sum of this stage's budgets, in place of the one computed from
                            its edges. Each edge keeps its share. Changing it replaces the stage's pods.
                        device:
                          enum:
                          - cpu
                          - cuda
                          - npu
                          type: string
                          description: Where each rank keeps the pool for edges with Mooncake or Yuanrong;
                            the ranks divide those budgets. If it is left out it is npu with Yuanrong,
                            else that of the stage's accelerator, else cpu. Changing it replaces the pods
                            of a stage with such an edge.
                      description: Overrides the size and the place of each pod's pool.
                    accelerator:
                      type: object
                      properties:
                        type:
                          description: Decides the resource, the environment and the mounts of the first
                            container.
                          enum:
                          - Ascend
                          - NVIDIA
                          type: string
                        count:
                          type: integer
                          minimum: 1
                          maximum: 64
                          description: How many devices each pod gets. If it is left out, one for each
                            rank.
                        resourceName:
                          title: a resource with its domain, such as huawei.com/ascend-1980
                          description: As the nodes advertise it, if not nvidia.com/gpu or huawei.com/Ascend910.
                          type: string
                          maxLength: 253
                          pattern: ^([a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)?$
                      required:
                      - type
                      description: The devices for each pod. Changing it replaces the stage's pods.
                    id:
                      type: integer
                      minimum: 0
                      maximum: 1023
                      description: Its number, for callers that number stages, as vLLM-Omni does. If it
                        is left out, its position from 0. Changing it replaces the pods of this stage
                        and its neighbours.
                    ranks:
                      description: How many worker processes your command starts in each pod. With more
                        than one, or with Yuanrong, each is assigned a port, in STAGEWIRE_RANK_PORTS.
                        With vllmOmni, 1 stands for accelerator.count; with vllm, for the sizes in its
                        flags, or else its devices. Changing it replaces the stage's pods.
                      type: integer
                      minimum: 1
                      maximum: 64
                      default: 1
                    podsPerReplica:
                      description: How many pods form one replica. They become ready together and are
                        restarted together, and the Service leads to the first. Changing it replaces the
                        stage's pods.
                      type: integer
                      minimum: 1
                      maximum: 64
                      default: 1
                    colocate:
                      type: object
                      properties:
                        within:
                          description: What the pods are to share.
                          enum:
                          - Node
                          - Rack
                          - Zone
                          type: string
                        required:
                          description: Whether a pod waits for room there. Otherwise it is only a preference.
                          type: boolean
                          default: false
                      required:
                      - within
                      description: Keep each replica's pods together. Changing it replaces the stage's
                        pods.
                    scratchSize:
                      pattern: ^(([1-9][0-9]{0,14}(\.[0-9]{1,6})?|0\.[0-9]{0,5}[1-9][0-9]{0,5})(Ki|Mi|Gi|Ti|k|M|G|T)|[1-9][0-9]{0,14})$
                      minimum: 1
                      title: a size in bytes, such as 64Mi, 1.5Gi or 500M
                      description: Each pod's memory for rank queues and signals. It is charged to the
                        containers that use it. With podsPerReplica, the pool also grows by twice this,
                        to pass batches on. Changing it replaces the stage's pods.
                      default: 64Mi
                      x-kubernetes-int-or-string: true
                    autoscale:
                      type: object
                      properties:
                        min:
                          description: The fewest replicas; 0 is allowed.
                          type: integer
                          minimum: 0
                          maximum: 1000
                          default: 1
                        max:
                          description: The most replicas.
                          type: integer
                          minimum: 1
                          maximum: 1000
                        targetBacklog:
                          description: 'The backlog for each replica: payloads that wait on the stage''s
                            inbound edges, senders that wait for room there, and requests that its pods
                            report as queued or executing.'
                          type: integer
                          minimum: 1
                          maximum: 1000000
                          default: 4
                        cooldown:
                          title: a duration with a unit, such as 300s or 5m
                          description: How long fewer replicas must have been enough before any is removed.
                          type: string
                          maxLength: 48
                          pattern: ^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                          default: 60s
                      required:
                      - max
                      description: Scale on waiting work. Do not also aim a HorizontalPodAutoscaler at
                        the stage.
                      x-kubernetes-validations:
                      - rule: self.min <= self.max
                        message: min is more than max
                    readyWhen:
                      enum:
                      - AskingForWork
                      - Running
                      type: string
                      description: 'When a pod whose probes pass is ready: at once, or when its program
                        first asks for work, by a `Stage` or `take`. If it is left out, only the successors
                        to a replica that asked must ask. Changing it replaces no pod.'
                  required:
                  - name
                  - template
                maxItems: 32
                minItems: 1
                x-kubernetes-validations:
                - rule: self.all(s, !has(s.id) || self.exists_one(t, has(t.id) && t.id == s.id))
                  message: two stages have the same id
                - rule: 'self.map(s, (has(s.autoscale) ? s.autoscale.max : s.replicas) * s.podsPerReplica).sum()
                    <= 10000'
                  message: a pipeline can have 10,000 pods, counting each autoscale.max; split it
              edges:
                description: Who may send to whom. Edges may fan in, fan out and form cycles. Adding or
                  removing one replaces the pods of both stages.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - from
                - to
                type: array
                items:
                  type: object
                  properties:
                    from:
                      title: a name of lower-case letters, digits and hyphens that starts with a letter
                      description: The stage that puts or offers.
                      type: string
                      maxLength: 61
                      pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    to:
                      title: a name of lower-case letters, digits and hyphens that starts with a letter
                      description: The stage that gets or takes.
                      type: string
                      maxLength: 61
                      pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    payloadSize:
                      pattern: ^(([1-9][0-9]{0,14}(\.[0-9]{1,6})?|0\.[0-9]{0,5}[1-9][0-9]{0,5})(Ki|Mi|Gi|Ti|k|M|G|T)|[1-9][0-9]{0,14})$
                      minimum: 1
                      title: a size in bytes, such as 64Mi, 1.5Gi or 500M
                      description: The size of a typical large payload. Every pod at either end gets a
                        budget of payloadSize x inFlight, and one payload may use all of it. Changing
                        it replaces the pods of both stages.
                      default: 64Mi
                      x-kubernetes-int-or-string: true
                    inFlight:
                      description: How many payloads of payloadSize a sender can hold before `put` waits
                        for a receiver. Changing it replaces the pods of both stages.
                      type: integer
                      minimum: 1
                      maximum: 65536
                      default: 4
                    ttl:
                      title: a duration with a unit, such as 300s or 5m
                      description: How long a payload waits for a receiver before it is dropped and reported.
                        A change reaches running pods at once.
                      type: string
                      maxLength: 48
                      pattern: ^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                      default: 300s
                      x-kubernetes-validations:
                      - rule: duration(self) > duration('0s')
                        message: a ttl of zero would drop every payload
                    dispatch:
                      description: 'Who gets an offer: the first replica to take it, or each ready replica
                        in turn. A change reaches running pods at once.'
                      enum:
                      - Pull
                      - RoundRobin
                      default: Pull
                      type: string
                    engine:
                      description: What moves payloads of more than 64Ki. Stream runs in the agents and
                        needs nothing installed. The others run in the stages, can reach device memory,
                        and have ports that are not authenticated, so the manifest must state networkPolicy.
                        Changing it replaces every pod.
                      enum:
                      - Mooncake
                      - Stream
                      - Yuanrong
                      default: Stream
                      type: string
                    colocate:
                      type: object
                      properties:
                        within:
                          description: What the pods are to share.
                          enum:
                          - Node
                          - Rack
                          - Zone
                          type: string
                        required:
                          description: Whether a pod waits for room there. Otherwise it is only a preference.
                          type: boolean
                          default: false
                      required:
                      - within
                      description: Keep the pods of both ends together. Changing it replaces the pods
                        that it concerns.
                  required:
                  - from
                  - to
                maxItems: 128
              drainTimeout:
                title: a duration with a unit, such as 300s or 5m
                description: How long a stopping pod goes on serving payloads that no receiver has yet.
                  It is added to each pod's grace period, so changing it replaces every pod.
                type: string
                maxLength: 48
                pattern: ^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                default: 300s
              transport:
                type: object
                properties:
                  sameNode:
                    description: How payloads of 256Ki or more travel between pods of one node. With SharedMemory
                      the receiver maps the sender's memory, copy-on-write. That needs a hostPath and
                      an init container that runs as root, so the namespace must allow privileged pods.
                    enum:
                    - Network
                    - SharedMemory
                    default: Network
                    type: string
                  checksum:
                    type: boolean
                    description: Check each payload that crosses the network. A mismatch is fetched again;
                      the third raises PayloadLost, and is reported in an event. If it is left out, it
                      is on.
                  tls:
                    description: Use TLS 1.3 between agents, verified both ways by a certificate from
                      the operator.
                    type: boolean
                    default: false
                  interface:
                    title: a name such as eth1, or up to eight with commas between
                    description: The network interface for payloads, when it is not the one with the pod's
                      address; or several, as in eth0,net1, over which large payloads are spread. Every
                      pod must have them all.
                    type: string
                    maxLength: 144
                    pattern: ^([-A-Za-z0-9_.:]{1,15}( ?, ?[-A-Za-z0-9_.:]{1,15}){0,7})?$
                  protocol:
                    enum:
                    - ascend
                    - rdma
                    - tcp
                    type: string
                    description: 'The engines'' protocol. If it is left out: tcp for Mooncake, and ascend
                      for Yuanrong. Neither falls back to TCP. Stream always uses TCP.'
                  rdmaResource:
                    title: a resource with its domain, such as rdma/hca
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*$
                    description: 'The RDMA cards, as the nodes advertise them. The first container of
                      each stage with a Mooncake edge gets one, unless it states a number, and IPC_LOCK,
                      so the namespace must allow privileged pods. It needs protocol: rdma.'
                description: How payloads travel. Changing it replaces every pod that it concerns.
              agent:
                type: object
                properties:
                  image:
                    title: an image such as example.com/stagewire:0.2.0
                    description: The agents' image, of the same release as the package in the stages'
                      images. If it is left out, the chart's as of the pipeline's creation, or of its
                      last whole `kubectl stagewire restart`. Changing it replaces every pod.
                    type: string
                    maxLength: 1024
                    pattern: ^\S*$
                  resources:
                    type: object
                    properties:
                      requests:
                        description: By resource.
                        type: object
                        additionalProperties:
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,6})?(m|Ki|Mi|Gi|Ti|k|M|G|T)?$
                          minimum: 0
                          title: a quantity such as 2, 500m, "1.5" or 1Gi
                          x-kubernetes-int-or-string: true
                        maxProperties: 16
                      limits:
                        description: By resource.
                        type: object
                        additionalProperties:
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,6})?(m|Ki|Mi|Gi|Ti|k|M|G|T)?$
                          minimum: 0
                          title: a quantity such as 2, 500m, "1.5" or 1Gi
                          x-kubernetes-int-or-string: true
                        maxProperties: 16
                    description: As for any container. Each value overrides the chart's, and the one that
                      follows from the edges and the template. Changing it replaces every pod.
                  securityContext:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: As for any container. Each field overrides the chart's, and the one that
                      follows from the template. Changing it replaces every pod.
                description: The sidecar that moves payloads.
              rollout:
                type: object
                properties:
                  strategy:
                    description: Rolling replaces a few replicas at a time, and after an edit to one stage
                      only that stage's. Lockstep starts a whole new set of pods, switches the Services
                      to it, and retires the old set. Either way, each request is served by one manifest's
                      stages.
                    enum:
                    - Lockstep
                    - Rolling
                    default: Rolling
                    type: string
                  maxSurge:
                    pattern: ^(100|[1-9]?[0-9])%$
                    minimum: 0
                    title: an amount of replicas, such as 1 or 25%
                    description: How many replicas of a stage may run beyond its count; a percentage is
                      rounded up. With 0, old pods are stopped first. Under Lockstep, any other value
                      is a whole set.
                    default: 1
                    x-kubernetes-int-or-string: true
                  maxUnavailable:
                    pattern: ^(100|[1-9]?[0-9])%$
                    minimum: 0
                    title: an amount of replicas, such as 1 or 25%
                    x-kubernetes-int-or-string: true
                    description: How many replicas of a stage may be out of service under Rolling; a percentage
                      is rounded down. If it is left out it is 0, or 1 with a maxSurge of 0.
                  canary:
                    title: a share from 1% to 99%
                    type: string
                    pattern: ^[1-9][0-9]?%$
                    description: Stop each rollout when the new revision of the whole graph serves this
                      share of the requests, beside all the old pods. Remove it, or run `kubectl stagewire
                      rollout promote`, to go on.
                  paused:
                    type: boolean
                    description: Hold a rollout where it is, and begin none. Scaling and repairs go on.
                description: How pods are replaced. Changing it replaces none.
                x-kubernetes-validations:
                - rule: '!has(self.maxUnavailable) || ![self.maxSurge, self.maxUnavailable].all(x, string(x)
                    in [''0'', ''0%''])'
                  message: with maxSurge and maxUnavailable both 0, no pod could be replaced; raise one
                - rule: '!has(self.canary) || !(string(self.maxSurge) in [''0'', ''0%''])'
                  message: a canary runs beside the old pods, so maxSurge cannot be 0
              suspend:
                type: boolean
                description: Stop every pod, once it has passed its work on. Replica counts are remembered.
              scheduling:
                type: object
                properties:
                  gang:
                    description: 'What starts whole or not at all: each replica; or one replica of every
                      stage together, and then each further one.'
                    enum:
                    - Pipeline
                    - Replica
                    type: string
                  timeout:
                    title: a duration with a unit, such as 300s or 5m
                    description: How long a gang that is partly placed may hold its nodes. Its pods are
                      then deleted, and it tries again later. Allow for the time that your cluster takes
                      to add a node.
                    type: string
                    maxLength: 48
                    pattern: ^([0-9]{1,6}(\.[0-9]{1,6})?(ms|s|m|h)){1,3}$
                    default: 300s
                  provider:
                    description: 'What places the gangs: the default scheduler, or one that you have installed.'
                    enum:
                    - Default
                    - KAI
                    - Kueue
                    - Volcano
                    default: Default
                    type: string
                  queue:
                    title: a name of lower-case letters, digits, dots and hyphens
                    description: The provider's queue. If it is left out, the provider's default.
                    type: string
                    maxLength: 63
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$
                required:
                - gang
                description: Start pods in gangs. A change applies to pods made from then on.
                x-kubernetes-validations:
                - rule: duration(self.timeout) > duration('0s')
                  message: a timeout of zero would give no gang the time to be placed
                - rule: self.provider != 'Default' || !has(self.queue) || self.queue == ''
                  message: the default scheduler has no queues; name a provider, or remove queue
              topology:
                type: object
                properties:
                  zone:
                    title: a label such as topology.kubernetes.io/zone
                    description: The label that names a node's zone.
                    type: string
                    maxLength: 253
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    default: topology.kubernetes.io/zone
                  rack:
                    title: a label such as topology.kubernetes.io/zone
                    description: The label that names a node's rack.
                    type: string
                    maxLength: 253
                    pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                    default: topology.kubernetes.io/rack
                description: The nodes' labels, for `colocate` and for finding the nearest peer.
              commonMetadata:
                type: object
                properties:
                  labels:
                    description: Labels to add.
                    type: object
                    additionalProperties:
                      type: string
                    maxProperties: 64
                  annotations:
                    description: Annotations to add.
                    type: object
                    additionalProperties:
                      type: string
                    maxProperties: 64
                description: For all that is made for this pipeline. A template's or a Service's own come
                  first. Changing it replaces no pod.
              networkPolicy:
                type: boolean
                description: Give each stage a NetworkPolicy that admits only its receivers, the operator,
                  and anyone at its own and its metrics ports. If it is left out it is off, but with Mooncake
                  or Yuanrong it must be stated. Changing it replaces no pod.
              vllm:
                type: object
                properties:
                  model:
                    title: a name or a path, with no spaces
                    description: 'What `vllm serve` is given: a name on the hub, or a path in the pods.'
                    type: string
                    maxLength: 1024
                    pattern: ^[^-\s]\S*$
                  args:
                    description: More arguments for `vllm serve`, in both stages. A template's own come
                      after these.
                    type: array
                    items:
                      type: string
                    maxItems: 256
                required:
                - model
                description: Run the stages prefill and decode as vLLM, from an unmodified image. Their
                  edge and a stage named router are added, unless they are declared. The default payloadSize
                  stands for 128Ki for each token of --max-model-len, up to 2Gi. Changing it replaces
                  the pods of all three.
              vllmOmni:
                type: object
                properties:
                  model:
                    title: a name or a path, with no spaces
                    description: 'What `vllm serve` is given: a name on the hub, or a path in the pods.'
                    type: string
                    maxLength: 1024
                    pattern: ^[^-\s]\S*$
                  baseConfig:
                    description: 'The deploy config to build on: a path in the stages'' image, or the
                      name of a file in its vllm_omni/deploy. If it is left out, the one that vLLM-Omni
                      has for the model.'
                    type: string
                    maxLength: 1024
                  head:
                    title: a name of lower-case letters, digits and hyphens that starts with a letter
                    type: string
                    maxLength: 61
                    pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                    description: The stage that serves the API, on its port `http`, which is 8000 unless
                      it declares one. It has one replica. If it is left out, the first stage.
                  args:
                    description: More arguments for `vllm serve`, in every stage.
                    type: array
                    items:
                      type: string
                    maxItems: 256
                required:
                - model
                description: Run the stages as vLLM-Omni's, from an unmodified image. With no edges, each
                  stage sends to the next. An edge with the default payloadSize and inFlight gets a budget
                  of 2Gi. Changing it replaces every pod.
            required:
            - stages
            x-kubernetes-validations:
            - rule: '!has(self.edges) || !self.edges.exists(e, !self.stages.exists(s, s.name == e.from))'
              fieldPath: .edges
              message: 'an edge''s `from` names an unknown stage: add that stage to spec.stages, or correct
                the edge'
              messageExpression: '''an edge leads from unknown stage "%s": add that stage to spec.stages,
                or correct the edge''.format([self.edges.filter(e, !self.stages.exists(s, s.name == e.from))[0].from])'
            - rule: '!has(self.edges) || !self.edges.exists(e, !self.stages.exists(s, s.name == e.to))'
              fieldPath: .edges
              message: 'an edge''s `to` names an unknown stage: add that stage to spec.stages, or correct
                the edge'
              messageExpression: '''an edge leads to unknown stage "%s": add that stage to spec.stages,
                or correct the edge''.format([self.edges.filter(e, !self.stages.exists(s, s.name == e.to))[0].to])'
            - rule: '!has(self.edges) || !has(self.transport) || !self.transport.tls || self.edges.all(e,
                e.engine == ''Stream'')'
              message: 'Mooncake and Yuanrong cannot encrypt; use engine: Stream, or turn tls off'
            - rule: '!has(self.edges) || has(self.networkPolicy) || self.edges.all(e, e.engine == ''Stream'')'
              message: Mooncake and Yuanrong open ports that are not authenticated; set spec.networkPolicy
                to true to admit only this pipeline's pods there, or to false to admit anyone
            - rule: '!has(self.edges) || self.stages.all(s, !has(s.pool) || !has(s.pool.device) || s.pool.device
                == ''npu'' || self.edges.all(e, e.engine != ''Yuanrong'' || (e.from != s.name && e.to
                != s.name)))'
              message: 'Yuanrong moves only NPU memory; set pool.device: npu at both ends, or leave it
                out'
            - rule: '!has(self.transport) || !has(self.transport.rdmaResource) || (has(self.transport.protocol)
                && self.transport.protocol == ''rdma'' && has(self.edges) && self.edges.exists(e, e.engine
                == ''Mooncake''))'
              message: 'rdmaResource needs transport.protocol: rdma, and an edge with engine: Mooncake'
            - rule: '!has(self.vllmOmni) || self.stages.exists(s, s.name == (has(self.vllmOmni.head) ?
                self.vllmOmni.head : self.stages[0].name))'
              message: vllmOmni.head names an unknown stage
            - rule: '!has(self.vllmOmni) || self.stages.all(s, s.replicas < 2 || s.name != (has(self.vllmOmni.head)
                ? self.vllmOmni.head : self.stages[0].name))'
              message: vLLM-Omni's head can have only one replica
            - rule: '!has(self.vllmOmni) || self.stages.all(s, !has(s.autoscale) && s.podsPerReplica ==
                1)'
              message: vllmOmni goes with neither autoscale, as its head routes requests itself, nor podsPerReplica
            - rule: '!has(self.vllm) || !has(self.vllmOmni)'
              message: a pipeline can have vllm or vllmOmni, not both
            - rule: '!has(self.vllm) || [''prefill'', ''decode''].all(n, self.stages.exists(s, s.name
                == n))'
              message: vllm needs a stage named prefill, and one named decode
            - rule: '!has(self.vllm) || self.stages.all(s, !(s.name in [''prefill'', ''decode'', ''router''])
                || (s.podsPerReplica == 1 && !has(s.readyWhen) && (!has(s.autoscale) || s.autoscale.min
                > 0)))'
              message: with vllm, prefill, decode and router can have neither podsPerReplica, readyWhen
                nor an autoscale.min of 0, as the router refuses requests while a stage has no pod
          status:
            description: What the operator last saw.
            type: object
            properties:
              observedGeneration:
                description: The generation of the spec that this describes.
                type: integer
                default: 0
              conditions:
                description: 'Ready: every replica is ready and every edge is connected. Progressing:
                  pods are being started, replaced or removed. Degraded: something is wrong.'
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: Ready, Progressing or Degraded.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'False'
                      - 'True'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, and where.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
              readyReplicas:
                description: Ready replicas, out of those wanted.
                type: string
              connectedEdges:
                description: Connected edges, out of those that should be.
                type: string
              url:
                description: With vllm or vllmOmni, the base URL of the API.
                type: string
              revision:
                description: The number of the ControllerRevision that has this spec.
                type: integer
                default: 0
              agentImage:
                description: The image of that revision's agents.
                type: string
              canary:
                type: object
                properties:
                  stableRevision:
                    description: The number of the revision that an abort returns to.
                    type: integer
                  share:
                    description: Of the requests, the share that goes to the new revision now.
                    type: string
                  stages:
                    description: The two revisions' results, over the same time.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The stage's name.
                          type: string
                        stable:
                          type: object
                          properties:
                            requests:
                              description: How many the stage's handlers have finished.
                              type: integer
                            errors:
                              description: How many of those failed in them.
                              type: integer
                            cancelled:
                              description: How many nobody wanted any more, as after a timeout.
                              type: integer
                            unfinished:
                              description: How many are queued or executing now.
                              type: integer
                            meanLatency:
                              description: Of a call to a handler.
                              type: string
                            p95Latency:
                              description: A bound that 95% of those calls met.
                              type: string
                          required:
                          - requests
                          - errors
                          - cancelled
                          - unfinished
                          description: In the old revision's pods.
                        canary:
                          type: object
                          properties:
                            requests:
                              description: How many the stage's handlers have finished.
                              type: integer
                            errors:
                              description: How many of those failed in them.
                              type: integer
                            cancelled:
                              description: How many nobody wanted any more, as after a timeout.
                              type: integer
                            unfinished:
                              description: How many are queued or executing now.
                              type: integer
                            meanLatency:
                              description: Of a call to a handler.
                              type: string
                            p95Latency:
                              description: A bound that 95% of those calls met.
                              type: string
                          required:
                          - requests
                          - errors
                          - cancelled
                          - unfinished
                          description: In the new revision's pods.
                      required:
                      - name
                      - stable
                      - canary
                required:
                - stableRevision
                - share
                description: While a rollout is held as a canary.
              servingSet:
                description: The set of pods that the Services lead to.
                type: string
              currentSet:
                description: The set that follows the spec.
                type: string
              retiringSets:
                description: The sets that only finish the work they have.
                type: array
                items:
                  type: string
              switchedAt:
                description: When a set last began to retire.
                type: string
              flushingStages:
                description: The stages that may still hold requests which a replaced stage served.
                type: array
                items:
                  type: string
              flushingSince:
                description: When the last of those requests had reached them.
                type: string
              requestEdges:
                description: The edges that a `Stage` was last seen to serve.
                type: array
                items:
                  type: string
              resultEdges:
                description: Those that only a `Caller` was last seen to read.
                type: array
                items:
                  type: string
              allReplicaEdges:
                description: Those that have carried a request to all replicas, which now switch whole.
                type: array
                items:
                  type: string
              stages:
                description: What each stage was assigned.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The stage's name.
                      type: string
                    replicas:
                      description: How many replicas are wanted.
                      type: integer
                    readyReplicas:
                      description: How many of them are ready.
                      type: integer
                    revision:
                      description: A hash of all that its pods depend on.
                      type: string
                    provenRevision:
                      description: Until a replica of `revision` has served, the hash of the last that
                        did.
                      type: string
                    outgoingRevision:
                      description: While its rollout is paused, the hash of the pods that were being replaced.
                      type: string
                    service:
                      description: The Service for its ports.
                      type: string
                    reason:
                      description: The problem in one word.
                      type: string
                    problem:
                      description: What could not be done for it, or how its handler fails.
                      type: string
                    pods:
                      description: Its pods. In a very large pipeline, those that need attention first.
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            description: The pod's name.
                            type: string
                          state:
                            description: WaitingForTurn, WaitingForGang, WaitingForRoom, Starting, Init:<container>,
                              Loading, Ready, Draining, Lost, Completed, or what is wrong.
                            type: string
                          problem:
                            description: What is wrong.
                            type: string
                          restarts:
                            description: How often its containers have been restarted.
                            type: integer
                            default: 0
                          node:
                            description: The node that runs it.
                            type: string
                          host:
                            description: The address at which other agents reach it.
                            type: string
                          dataHost:
                            description: Its addresses on transport.interface.
                            type: string
                          agentVersion:
                            description: The release of Stagewire that its agent runs.
                            type: string
                          ports:
                            description: Its agent's ports, and the stage's own.
                            type: string
                          pool:
                            description: The size of its shared memory.
                            type: string
                          enginePool:
                            description: The budget that each rank registers with engines.
                            type: string
                        required:
                        - name
                        - state
                        - ports
                        - pool
                    unlistedPods:
                      description: How many more there are, in each state.
                      type: string
                    backoff:
                      type: object
                      properties:
                        attempts:
                          description: How many of its gangs in a row could not be placed.
                          type: integer
                        until:
                          description: When it tries again.
                          type: string
                        cause:
                          description: What kept the last one from being placed.
                          type: string
                      required:
                      - attempts
                      - until
                      - cause
                      description: Why it is not trying to place a gang just now.
                  required:
                  - name
                  - replicas
                  - readyReplicas
                  - revision
              edges:
                description: How each edge is connected.
                type: array
                items:
                  type: object
                  properties:
                    edge:
                      description: The sending and the receiving stage.
                      type: string
                    budget:
                      description: The room for payloads at each sender.
                      type: string
                    engine:
                      description: Its engine, unless that is Stream.
                      type: string
                    connected:
                      description: The sender-receiver pairs in which both agents report a link.
                      type: integer
                    pairs:
                      description: The pairs that there should be.
                      type: integer
                    state:
                      description: Connected, Connecting, Disconnected, or Idle with a stage at zero.
                      type: string
                    crossZone:
                      description: The bytes that its running senders have delivered to other zones.
                      type: string
                    reason:
                      description: The problem in one word.
                      type: string
                    problem:
                      description: What is wrong, and what to change.
                      type: string
                  required:
                  - edge
                  - budget
                  - connected
                  - pairs
                  - state
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must be lower-case letters, digits and hyphens, and start with a letter
        - rule: self.spec.stages.all(s, size(s.name) < 63 - size(self.metadata.name))
          fieldPath: .spec.stages
          message: '`<pipeline>-<stage>` names a Service, so it can have at most 63 characters'
{{- end }}
