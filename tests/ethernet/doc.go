// Package ethernet tests TCP between two hosts with two interfaces each: which of them the data
// takes, what happens when one dies, and how many streams a bottleneck gets. The hosts are network
// namespaces, so its tests have the build tag netns and need root. The ranks themselves run without.
package ethernet
