# Run by build.sh, in the output directory.

WARNINGS := -Wall -Wextra -Werror
CFLAGS := -O2 -fPIC -MMD -MP $(WARNINGS)
CXXFLAGS := -std=c++20 $(CFLAGS) -isystem $(CUDA_INCLUDE) -isystem $(NCCL_PREFIX)/include

objects = $(patsubst $(SOURCE)/%.cc,objects/%.o,$(wildcard $(1:%=$(SOURCE)/%/*.cc)))
STANDIN := $(call objects,cuda kernel) builtin.o
JOB := $(call objects,job)

all: nccl-job libnvidia-ml.so.1

# The stand-in has the driver's name, by which a plugin tells that CUDA is loaded.
libcuda.so.1: $(STANDIN)
	$(CXX) -shared -pthread -Wl,-soname,$@ -Wl,-z,defs -o $@ $^ -ldl

libnvidia-ml.so.1: libcuda.so.1
	ln -sf $< $@

# Binding is lazy, so that the job also starts on releases that lack some of its calls.
nccl-job: $(JOB) libcuda.so.1
	$(CXX) -pthread -Wl,-z,lazy -Wl,--allow-shlib-undefined -o $@ $^ $(NCCL_PREFIX)/lib/libnccl.so.2 -ldl

objects/%.o: $(SOURCE)/%.cc $(SOURCE)/rig.mk
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c -o $@ $<

builtin.o: $(SOURCE)/../nccl/builtin/builtin.c $(SOURCE)/rig.mk
	$(CC) $(CFLAGS) -c -o $@ $<

-include $(STANDIN:.o=.d) $(JOB:.o=.d)
