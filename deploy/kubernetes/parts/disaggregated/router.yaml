apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: &router
      app.kubernetes.io/name: shunter
      app.kubernetes.io/component: router
  template:
    metadata:
      labels: *router
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 320
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *router}
      containers:
        - name: shunter
          image: shunter
          command: [shunter, route]
          args:
            - --host=0.0.0.0
            - --prefill=dns+http://prefill-leaders:8000
            - --decode=dns+http://decode-leaders:8000
            - --shutdown-timeout=300
            - --api-server-count=4
          env:
            - name: SHUNTER_API_KEY
              valueFrom: {secretKeyRef: {name: shunter, key: api-key}}
            - name: SHUNTER_CLUSTER_SECRET
              valueFrom: {secretKeyRef: {name: shunter, key: cluster-secret}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # The image's default is all of the node's GPUs.
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /metrics, port: http} # /health fails while a role has no replica.
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]} # It refuses requests after SIGTERM, so it must leave the service first.
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 4, memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector:
    app.kubernetes.io/name: shunter
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: shunter
      app.kubernetes.io/component: router
