package core

import (
	"net/netip"

	"keel/internal/fabric"
	"keel/internal/logging"
	"keel/internal/settings"
	"keel/internal/sock"
)

// Inventory is what an instance has found on its host. It holds nothing open.
//
// NCCL lists its devices once in a process, so a link that is down while a later communicator
// starts changes neither its transport nor its device numbers. Keel releases everything after
// the last communicator, and gets the same from an inventory. The zero Inventory is none.
type Inventory struct {
	interfaceRule interfaceRule
	interfaces    []sock.Interface
	portRule      portRule
	ports         fabric.Inventory
}

// interfaceRule is the settings that choose interfaces.
type interfaceRule struct {
	names, commID string
	family        settings.Family
}

func interfaceRuleOf(s *settings.Settings) interfaceRule {
	return interfaceRule{names: s.Socket.Interfaces.Text, commID: s.Socket.CommID, family: s.Socket.Family}
}

func (v *Inventory) keepInterfaces(s *settings.Settings, all []sock.Interface) {
	v.interfaceRule = interfaceRuleOf(s)
	v.interfaces = all
}

// listInterfaces returns the inventory's interfaces if they will do, and otherwise chooses anew.
func (v *Inventory) listInterfaces(s *settings.Settings, log logging.Func) ([]sock.Interface, error) {
	if v.interfaces != nil && v.interfaceRule == interfaceRuleOf(s) {
		if all := sock.Renew(v.interfaces); all != nil {
			return all, nil
		}
	}
	list, err := sock.Interfaces(&s.Socket)
	logEach(log.Warnf, list.Warnings)
	logEach(log.Infof, list.Remarks)
	return list.All, err
}

// portRule is the settings that choose ports and their GIDs.
type portRule struct {
	transport                    settings.Transport
	names, sysfs                 string
	gidIndex, flidIndex, version int
	family                       settings.Family
	addresses                    netip.Prefix
}

func portRuleOf(s *settings.Settings) portRule {
	ib := &s.IB
	return portRule{
		transport: s.Transport, names: ib.HCA.Text, sysfs: s.Sysfs,
		gidIndex: ib.GIDIndex, flidIndex: ib.FLIDIndex, version: ib.RoCEVersion, family: ib.Family, addresses: ib.Range,
	}
}

func (v *Inventory) keepPorts(s *settings.Settings, ports fabric.Inventory) {
	v.portRule = portRuleOf(s)
	v.ports = ports
}

// portsFor returns nil if the ports are to be chosen anew.
func (v *Inventory) portsFor(s *settings.Settings) fabric.Inventory {
	if v.portRule != portRuleOf(s) {
		return nil
	}
	return v.ports
}
