// Stands in for libmlx5. Devices whose names begin with mlx5 are its own, and those that end in 8 have Data Direct.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

bool mlx5dv_is_supported(struct ibv_device *device) { return strncmp(device->name, "mlx5", 4) == 0; }

int mlx5dv_get_data_direct_sysfs_path(struct ibv_context *context, char *path, size_t size) {
  const char *name = context->device->name;
  if (name[strlen(name) - 1] != '8') return ENODEV;
  snprintf(path, size, "/devices/pci0009:00/0009:01:00.0");
  return 0;
}
