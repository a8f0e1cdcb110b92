//go:build nogpu

package nogpu

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"keel/tests/command"
)

// site is a host on which the recipes of docs/rollout.md are followed.
type site struct {
	t *testing.T
	// dir stands for the root of its file system.
	dir string
}

func newSite(t *testing.T) site { return site{t, t.TempDir()} }

func (s site) path(name string) string { return filepath.Join(s.dir, name) }

func (s site) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s site) read(path string) string {
	text, err := os.ReadFile(path)
	s.must(err)
	return string(text)
}

// standIns run keel, and note what else they are given.
const standIns = `
srun() { case "$*" in *"keel doctor") "$KEEL" doctor ;; *) env | grep '^NCCL_NET' >"$SITE/environment" ;; esac; }
kubectl() { echo "${@: -1}" >>"$SITE/applied"; }
`

// follow runs the recipe under a heading, in a shell that has env.
func (s site) follow(heading string, env ...string) {
	s.t.Helper()
	_, section, _ := strings.Cut(s.read(filepath.Join(command.Root(), "docs/rollout.md")), "### "+heading+"\n")
	_, section, _ = strings.Cut(section, "```sh\n")
	recipe, _, found := strings.Cut(section, "```")
	if !found {
		s.t.Fatalf("no recipe under %q", heading)
	}
	env = append(env, "SITE="+s.dir, "KEEL="+command.Keel(s.t), "LD_LIBRARY_PATH="+filepath.Dir(command.Plugin(s.t)))
	command.Program(s.t, env, "bash", "-ec", standIns+strings.ReplaceAll(recipe, "/etc/nccl.conf", s.path("nccl.conf"))).Exits(0)
}

// launched returns the variables with which the last recipe has started a job.
func (s site) launched() []string { return strings.Fields(s.read(s.path("environment"))) }

// job has only env and the site's nccl.conf to choose its network by.
func (s site) job(builtIn bool, env ...string) Job {
	return Job{Scenario: "collectives ops=allreduce sizes=1001", Ranks: 2, Wire: Peermem, BuiltIn: builtIn, Prepare: func(_ int, cmd *exec.Cmd) {
		cmd.Env = slices.DeleteFunc(cmd.Env, func(entry string) bool { return strings.HasPrefix(entry, "NCCL_NET_PLUGIN=") })
		cmd.Env = slices.Concat(cmd.Env, env, []string{"NCCL_CONF_FILE=" + s.path("nccl.conf")})
	}}
}

const withKeel, withoutKeel = false, true

func TestRollingOutAndBackUnderSlurm(t *testing.T) {
	rig, s := open(t, *libraries), newSite(t)
	s.follow("Try it in one job")
	tried := s.launched()
	run(t, rig, s.job(withKeel, tried...))

	s.must(os.WriteFile(s.path("nccl.conf"), []byte("NCCL_IB_TC=106"), 0o644))
	s.follow("Make it the default")
	run(t, rig, s.job(withKeel))
	s.follow("Take one job back", tried...)
	run(t, rig, s.job(withoutKeel, s.launched()...))

	s.must(os.WriteFile(s.path("nccl.conf"), []byte(s.read(s.path("nccl.conf"))+"NCCL_NET=Keel\n"), 0o644))
	result, _ := attempt(t, rig, s.job(withoutKeel, s.launched()...))
	expectLine(t, result, "Failed to initialize any NET plugin")
	s.follow("Take one job back when nccl.conf demands Keel")
	run(t, rig, s.job(withoutKeel, s.launched()...))

	s.follow("Take all jobs back")
	run(t, rig, s.job(withoutKeel))
	if left := s.read(s.path("nccl.conf")); left != "NCCL_IB_TC=106\n" {
		t.Errorf("nccl.conf has become %q", left)
	}
}

// manifest is what matters here of a ConfigMap or a Job.
type manifest struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]string
	Spec     struct {
		Template struct {
			Spec struct {
				InitContainers []container `yaml:"initContainers"`
				Containers     []container
			}
		}
	}
}

type container struct {
	Command []string
	EnvFrom []struct {
		ConfigMapRef struct{ Name string } `yaml:"configMapRef"`
	} `yaml:"envFrom"`
	VolumeMounts []struct {
		Name      string
		MountPath string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
}

// resolve turns a path in the container into one of the site's.
func (s site) resolve(c container, word string) string {
	for _, m := range c.VolumeMounts {
		if rest, found := strings.CutPrefix(word, m.MountPath); found {
			s.must(os.MkdirAll(s.path(m.Name), 0o755))
			return s.path(m.Name) + rest
		}
	}
	// The Dockerfile puts there what a build has.
	return strings.Replace(word, "/opt/keel", filepath.Dir(filepath.Dir(command.Plugin(s.t))), 1)
}

// startPod runs the first init container of the job that has been applied, and returns the variables of its main one.
func (s site) startPod() (env []string) {
	objects := map[string]manifest{}
	for file := range strings.FieldsSeq(s.read(s.path("applied"))) {
		for documents := yaml.NewDecoder(strings.NewReader(s.read(filepath.Join(command.Root(), file)))); ; {
			var m manifest
			err := documents.Decode(&m)
			if errors.Is(err, io.EOF) {
				break
			}
			s.must(err)
			objects[m.Kind+"/"+m.Metadata.Name] = m
		}
	}
	pod := objects["Job/train"].Spec.Template.Spec
	var argv []string
	for _, word := range pod.InitContainers[0].Command {
		argv = append(argv, s.resolve(pod.InitContainers[0], word))
	}
	command.Program(s.t, nil, argv...).Exits(0)
	main := pod.Containers[0]
	for name, value := range objects["ConfigMap/"+main.EnvFrom[0].ConfigMapRef.Name].Data {
		env = append(env, name+"="+s.resolve(main, value))
	}
	return env
}

func TestRollingOutAndBackUnderKubernetes(t *testing.T) {
	rig, s := open(t, *libraries), newSite(t)
	s.follow("Start a job on Keel")
	// Only the copy in the pod is of this release.
	expectLine(t, run(t, rig, s.job(withKeel, s.startPod()...)), "Keel "+command.Release)
	s.follow("Start it again without")
	run(t, rig, s.job(withoutKeel, s.startPod()...))
}
