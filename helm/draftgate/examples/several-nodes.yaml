# Two nodes of eight MI300X. The cluster needs the LeaderWorkerSet controller.
models:
  deepseek:
    model: deepseek-ai/DeepSeek-V3.2
    drafter: mtp
    engine:
      nnodes: 2
      tensor_parallel_size: 16      # over both nodes, so each pod gets 8 GPUs
cache: {hostPath: /var/cache/draftgate}

# For RDMA. The names are those that your device plugin and Multus were set up with, and the
# nodes' container runtime must not limit locked memory.
resources:
  limits: {rdma/hca_shared_devices_a: 1}
podAnnotations:
  k8s.v1.cni.cncf.io/networks: rdma-net
env:                                # with hostNetwork, remove these or name the nodes' interface
  - {name: GLOO_SOCKET_IFNAME, value: eth0}
  - {name: NCCL_SOCKET_IFNAME, value: eth0}
