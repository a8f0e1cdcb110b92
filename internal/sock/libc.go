package sock

// NCCL takes the first address that the C library lists for an interface or a name. Go's
// own functions know no labels and keep another order, so these ask the C library too.

/*
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>
*/
import "C"

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"unsafe"
)

// ipOf returns the zero address for anything but IPv4 and IPv6.
func ipOf(address *C.struct_sockaddr) netip.Addr {
	switch {
	case address == nil:
	case address.sa_family == C.AF_INET:
		return netip.AddrFrom4(*(*[4]byte)(unsafe.Pointer(&(*C.struct_sockaddr_in)(unsafe.Pointer(address)).sin_addr)))
	case address.sa_family == C.AF_INET6:
		return netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&(*C.struct_sockaddr_in6)(unsafe.Pointer(address)).sin6_addr)))
	}
	return netip.Addr{}
}

// addressesOf returns an entry for each address of the links that have a flag, such as
// IFF_RUNNING. All of IPv4 come before those of IPv6.
func addressesOf(links []net.Interface, flag C.uint) (all []Interface, err error) {
	var list *C.struct_ifaddrs
	if failed, err := C.getifaddrs(&list); failed != 0 {
		return nil, err
	}
	defer C.freeifaddrs(list)
	byName := map[string]net.Interface{}
	for _, link := range links {
		byName[link.Name] = link
	}
	for entry := list; entry != nil; entry = entry.ifa_next {
		ip := ipOf(entry.ifa_addr)
		if !ip.IsValid() || entry.ifa_flags&flag == 0 {
			continue
		}
		label := C.GoString(entry.ifa_name)
		name, _, _ := strings.Cut(label, ":")
		bits, _ := net.IPMask(ipOf(entry.ifa_netmask).AsSlice()).Size()
		all = append(all, Interface{Name: label, Index: byName[name].Index, MTU: byName[name].MTU, Addr: netip.PrefixFrom(ip, bits)})
	}
	return all, nil
}

// resolve returns the address that host spells, or else the first that it has.
func resolve(host string) (netip.Addr, error) {
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip, nil
	}
	name := C.CString(host)
	defer C.free(unsafe.Pointer(name))
	var list *C.struct_addrinfo
	if code := C.getaddrinfo(name, nil, &C.struct_addrinfo{ai_socktype: C.SOCK_STREAM}, &list); code != 0 {
		return netip.Addr{}, errors.New(C.GoString(C.gai_strerror(code)))
	}
	defer C.freeaddrinfo(list)
	return ipOf(list.ai_addr), nil
}
