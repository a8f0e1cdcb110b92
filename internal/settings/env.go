package settings

/*
#cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>

extern char **environ;
static const char *keel_environ(int i) { return environ ? environ[i] : NULL; }

static bool keel_strtoll(const char *text, int base, long long *n, size_t *used) {
	char *end;
	errno = 0;
	*n = strtoll(text, &end, base);
	*used = (size_t)(end - text);
	return errno == 0 && end != text;
}

// The table of an environment plugin. Its two versions differ only in the arguments of init.
struct keel_env_plugin {
	const char *name;
	void (*init)(void), (*finalize)(void);
	const char *(*get)(const char *name);
};

// Returns the table in a library that is loaded already, and that NCCL keeps until the process exits.
static const struct keel_env_plugin *keel_env_plugin(const char *file) {
	void *library = dlopen(*file ? file : NULL, RTLD_LAZY | RTLD_NOLOAD);
	if (!library) return NULL;
	void *table = dlsym(library, "ncclEnvPlugin_v2");
	if (!table) table = dlsym(library, "ncclEnvPlugin_v1");
	dlclose(library);
	return table;
}

static const char *keel_getenv(const struct keel_env_plugin *plugin, const char *name) {
	return plugin ? plugin->get(name) : getenv(name);
}
*/
import "C"

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unsafe"
)

// Env maps the names of variables to their values.
type Env map[string]string

// ProcessEnv returns the variables that concern Keel, as NCCL sees them now. Go's own
// copy of the environment lacks what the host or nccl.conf set after start.
func ProcessEnv() Env {
	env := Env{}
	for i := C.int(0); C.keel_environ(i) != nil; i++ {
		name, _, _ := strings.Cut(C.GoString(C.keel_environ(i)), "=")
		if strings.HasPrefix(name, "NCCL_") || name == sysfsPath {
			env[name] = getenv(nil, name)
		}
	}
	if plugin := envPlugin(env["NCCL_ENV_PLUGIN"]); plugin != nil {
		env.consult(plugin)
	}
	return env
}

// Getenv returns a variable as the host process sees it now.
func Getenv(name string) string { return getenv(nil, name) }

func getenv(plugin *C.struct_keel_env_plugin, name string) string {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	return C.GoString(C.keel_getenv(plugin, cname))
}

// envPlugin returns the environment plugin that NCCL has loaded for this value of NCCL_ENV_PLUGIN, or nil.
func envPlugin(name string) *C.struct_keel_env_plugin {
	files := []string{cmp.Or(name, "libnccl-env.so"), "libnccl-env-" + name + ".so"}
	switch strings.ToUpper(name) {
	case "NONE":
		return nil
	case "STATIC_PLUGIN":
		files = []string{""} // the program itself
	}
	for _, file := range files {
		cfile := C.CString(file)
		plugin := C.keel_env_plugin(cfile)
		C.free(unsafe.Pointer(cfile))
		if plugin != nil {
			return plugin
		}
	}
	return nil
}

// consult takes the plugin's answers. For NCCL they replace the environment altogether.
// Keel's own variables, which a plugin need not know, stay where it has no value.
func (env Env) consult(plugin *C.struct_keel_env_plugin) {
	names := append(slices.Collect(maps.Keys(env)), "NCCL_NET_PLUGIN_REF_COUNT")
	for _, v := range Table() {
		names = append(names, v.Name)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if name == sysfsPath || name == "NCCL_ENV_PLUGIN" {
			continue
		}
		if value := getenv(plugin, name); value != "" {
			env[name] = value
		} else if !own(name) {
			delete(env, name)
		}
	}
}

// leadingInt reads the integer with which text begins, with the C function that NCCL
// uses. Base 0 takes decimal, hexadecimal and octal. ok is false without a digit, or on overflow.
func leadingInt(text string, base int) (n int, rest string, ok bool) {
	ctext := C.CString(text)
	defer C.free(unsafe.Pointer(ctext))
	var value C.longlong
	var used C.size_t
	ok = bool(C.keel_strtoll(ctext, C.int(base), &value, &used))
	return int(value), text[used:], ok
}

// TextAsZero reads env as NCCL did before 2.32. There a number without a digit, such as "off",
// is 0 and not the default. The warnings name the release.
func (env Env) TextAsZero(release string) (warnings []string) {
	for _, v := range Table() {
		value := env[v.Name]
		if _, rest, _ := leadingInt(value, 0); v.takesNumber() && value != "" && rest == value {
			env[v.Name] = "0"
			warnings = append(warnings, fmt.Sprintf("%s=%q acts as 0, since %s reads any text so; allowed: %s", v.Name, value, release, v.Allowed))
		}
	}
	return warnings
}

// Int returns the number that NCCL would read from a variable, or otherwise.
func (env Env) Int(name string, otherwise int) int {
	if n, _, ok := leadingInt(env[name], 0); ok {
		return n
	}
	return otherwise
}
