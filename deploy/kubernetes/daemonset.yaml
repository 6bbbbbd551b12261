# One daemon on each node. It needs the secret profd-tls: see docs/deploying.md.
apiVersion: v1
kind: Namespace
metadata:
  name: profd
  labels:
    # For hostPID, hostPath and hostPort. The container itself is not privileged.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: profd
  namespace: profd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: profd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: profd
    spec:
      # The kernel tells the daemon an agent's pid only if the daemon can see that process.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named profd would set PROFD_PORT
      tolerations:
        - operator: Exists
          effect: NoSchedule
      securityContext:
        runAsUser: 0 # agents trust root, and root owns a newly created hostPath
        runAsGroup: 7461
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: profd
          image: profd:0.2.0 # from deploy/Dockerfile, in your registry
          env:
            - { name: PROFD_DIR, value: /run/profd }
            - { name: PROFD_AGENT_GROUP, value: "7461" }
            # Not in PROFD_DIR: training pods mount that, and their root could call the API.
            # An emptyDir is writable by all, so the daemon makes a private folder in it.
            - { name: PROFD_CONTROL_DIR, value: /run/control/profd }
            - { name: PROFD_STORE, value: /var/lib/profd }
            - { name: PROFD_STORE_LIMIT, value: 20GB }
            - { name: PROFD_TLS_DIR, value: /etc/profd/tls }
            - { name: PROFD_LISTEN, value: "0.0.0.0:7461" }
            # Metrics are on the pod's loopback. For Prometheus to scrape them, write 0.0.0.0:7462.
            - { name: PROFD_METRICS, value: "7462" }
          ports:
            - { name: grpc, containerPort: 7461, hostPort: 7461 }
          readinessProbe:
            tcpSocket:
              port: grpc
          resources:
            requests: { cpu: 50m, memory: 192Mi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: sockets, mountPath: /run/profd }
            - { name: control, mountPath: /run/control }
            - { name: store, mountPath: /var/lib/profd }
            - { name: tls, mountPath: /etc/profd/tls, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            # For the jobs' memory limits and OOM kills. The pod's own /sys/fs/cgroup has only its own.
            - { name: cgroups, mountPath: /host/cgroup, readOnly: true, recursiveReadOnly: IfPossible }
      volumes:
        - name: sockets
          hostPath: { path: /run/profd, type: DirectoryOrCreate }
        - name: store
          hostPath: { path: /var/lib/profd, type: DirectoryOrCreate }
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
        - name: control
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: tls
          secret: { secretName: profd-tls, defaultMode: 256 } # 0400
