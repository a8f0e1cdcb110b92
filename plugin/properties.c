// Go fills in the newest properties, and each older version takes the members that it has.
#include "_cgo_export.h"

#define SINCE_V6                                                                                          \
  .name = p.name, .pciPath = p.pciPath, .guid = p.guid, .ptrSupport = p.ptrSupport, .speed = p.speed, \
  .port = p.port, .latency = p.latency, .maxComms = p.maxComms, .maxRecvs = p.maxRecvs
#define SINCE_V7 SINCE_V6, .netDeviceType = p.netDeviceType, .netDeviceVersion = p.netDeviceVersion
#define SINCE_V8 SINCE_V7, .regIsGlobal = p.regIsGlobal
#define SINCE_V9 \
  SINCE_V8, .forceFlush = p.forceFlush, .vProps = first_members(&p.vProps), .maxP2pBytes = p.maxP2pBytes, .maxCollBytes = p.maxCollBytes
#define SINCE_V11 SINCE_V9, .maxMultiRequestSize = p.maxMultiRequestSize

static ncclNetVDeviceProps_v9_t first_members(const ncclNetVDeviceProps_v12_t *all) {
  ncclNetVDeviceProps_v9_t few = {0};
  for (; few.ndevs < all->ndevs && few.ndevs < NCCL_NET_MAX_DEVS_PER_NIC_V11; few.ndevs++) few.devs[few.ndevs] = all->devs[few.ndevs];
  return few;
}

ncclResult_t keel_properties_v12(int dev, ncclNetProperties_v12_t *props) {
  return GO(keelProperties(dev, NCCL_NET_DEVICE_HOST, props));
}

ncclResult_t keel_proxy_properties_v12(int dev, ncclNetProperties_v12_t *props) {
  return GO(keelProperties(dev, NCCL_NET_DEVICE_GIN_PROXY, props));
}

#define OLDER(function, version, ...)                                                     \
  ncclResult_t function##_v##version(int dev, ncclNetProperties_v##version##_t *props) { \
    ncclNetProperties_v12_t p;                                                            \
    ncclResult_t result = function##_v12(dev, &p);                                        \
    if (result == ncclSuccess) *props = (ncclNetProperties_v##version##_t){__VA_ARGS__};  \
    return result;                                                                        \
  }

OLDER(keel_properties, 6, SINCE_V6)
OLDER(keel_properties, 7, SINCE_V7)
OLDER(keel_properties, 8, SINCE_V8)
OLDER(keel_properties, 9, SINCE_V9)
OLDER(keel_properties, 11, SINCE_V11)
OLDER(keel_proxy_properties, 11, SINCE_V11)
