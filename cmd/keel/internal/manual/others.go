package manual

// others is the variables that Keel or its command reads, apart from its settings.
var others = []struct{ names, doc string }{
	{"`NCCL_NET_PLUGIN`, `NCCL_NET`", "Tell NCCL to load Keel, and to insist on it. `keel doctor` checks both. See [Keel under NCCL](nccl.md)."},
	{"`NCCL_NET_PLUGIN_REF_COUNT`", "Above 0, NCCL keeps the library loaded, and Keel keeps its fused devices from one communicator to the next."},
	{"`NCCL_ENV_PLUGIN`", "Where NCCL has loaded an environment plugin, Keel asks it for every setting, as NCCL does. Only `NCCL_KEEL_*` variables fall back on the environment. The command does not load the plugin, and so does not see its values."},
	{"`NCCL_CONF_FILE`, `HOME`", "Where the command looks for nccl.conf."},
	{"`SYSFS_PATH`", "The root of sysfs, as for libibverbs."},
	{"`KEEL_RENDEZVOUS`", "The `host:port` by which the ranks of a Go program, `keel doctor` or `keel bench` reach rank 0. It overrides what follows from the launcher. See [Launchers](launchers.md)."},
	{"`RANK`, `WORLD_SIZE`, `MASTER_ADDR`, `MASTER_PORT`, `TORCHELASTIC_RUN_ID`", "The rank, the meeting place and the job under torchrun."},
	{"`OMPI_COMM_WORLD_RANK`, `OMPI_COMM_WORLD_SIZE`, `OMPI_COMM_WORLD_LOCAL_SIZE`, `PMIX_NAMESPACE`, `OMPI_MCA_ess_base_jobid`", "The same under Open MPI."},
	{"`PMI_RANK`, `PMI_SIZE`, `PMI_FD`, `PMI_HOSTNAME`, `PMI_JOBID`, `MPI_LOCALNRANKS`, `I_MPI_HYDRA_UUID`", "The same under MPICH and Intel MPI."},
	{"`SLURM_PROCID`, `SLURM_STEP_NUM_TASKS`, `SLURM_STEP_NODELIST`, `SLURM_JOB_NODELIST`, `SLURM_JOB_ID`, `SLURM_STEP_ID`", "The same under Slurm."},
	{"`PMI_ID`, `PMIX_RANK`, `MV2_COMM_WORLD_RANK`, `FLUX_TASK_RANK`, `JSM_NAMESPACE_RANK`, `PALS_RANKID`, `ALPS_APP_PE`", "Show a launcher that Keel [cannot use](launchers.md#other-launchers)."},
	{"`NO_COLOR`, `TERM`", "The command prints no colour if the first is set, or the second is `dumb`."},
	{"`GOMEMLIMIT`, `GOGC`, `GODEBUG`, `GOTRACEBACK`", "The plugin's Go runtime takes only what cannot harm the job: a well-formed memory limit, a `GOGC` below 100, a `GODEBUG` made of `gctrace`, `gcpacertrace`, `inittrace`, `scavtrace` and `schedtrace`, and any `GOTRACEBACK`. It ignores other values, and all other variables of Go's, such as `GOMAXPROCS`."},
}
